//! Turns the values of a batch into views.
//!
//! Buffers, arrays and views of host memory are read here. The package first vets whatever concerns PyTorch, and
//! exports its tensors. It wraps a batch by itself if that has anything else: device memory, which waits for a stream,
//! an object that only DLPack describes, or one that has to be refused.

use smallvec::SmallVec;

use super::cpython::{Buffer, Object, PyResult, name};
use super::holds::{Held, hold};
use super::params::{Objects, Package, Source, object_of};
use crate::ffi::handle::{Handle, tw_view};
use crate::ffi::wrap::wrap;
use crate::peer::Views;
use crate::{DType, Owner, View};

/// What a verb does with its views.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub fills: bool,
    pub lasts: Lasts,
}

/// How long a verb may use its views.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lasts {
    /// Until the call from Python returns, which it does only when the verb has ended.
    Call,
    /// Until the op has ended, which dropping its handle waits for.
    Op,
    Beyond,
}

#[derive(Default)]
pub(super) struct Batch {
    pub keys: Objects,
    pub views: Views,
    /// What keeps the memory alive, if the views last only for the call, and so need not hold it themselves.
    pub lent: SmallVec<[Held; 1]>,
    /// Whatever else keeps the memory alive, for as long as the op runs.
    pub owners: Option<Object>,
    /// The package's `Destinations`, which tell PyTorch of a write.
    pub destinations: Option<Object>,
}

/// The dtype of a buffer's elements, if they are numbers in native byte order.
pub(super) fn dtype_of(format: &[u8], item_bytes: usize) -> Option<DType> {
    let native: &[u8] = if cfg!(target_endian = "little") { b"@=<" } else { b"@=>!" };
    let family = match &format[format.iter().take_while(|order| native.contains(order)).count()..] {
        b"?" => return Some(DType::BOOL),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => DType::I8,
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => DType::U8,
        [b'e' | b'f' | b'd'] => DType::F32,
        b"Zf" | b"Zd" | b"F" | b"D" => DType::C64,
        _ => return None,
    };
    DType::new(family.code(), (8 * item_bytes).try_into().ok()?, 1).ok()
}

/// Returns the owner that a view needs to have this for as long as it is used.
type Keep<'a> = &'a mut dyn FnMut(Held) -> Option<Owner>;

fn view_of_buffer(buffer: Buffer, keep: Keep<'_>) -> Option<View> {
    let dtype = dtype_of(buffer.format(), buffer.0.item_bytes as usize)?;
    let (data, writable) = (buffer.0.data, buffer.0.is_read_only == 0);
    let shape = SmallVec::<[_; 4]>::from_slice(buffer.shape());
    let strides = buffer.strides_bytes().map(SmallVec::<[_; 4]>::from_slice);
    // SAFETY: the exporter vouches for this memory while the buffer lives, which is kept while the view is used.
    unsafe { View::from_raw(data, dtype, &shape, strides.as_deref(), writable, keep(Held::Buffer(buffer))) }
        .ok()
}

/// Makes the views of a batch. Its values tend to be of one class, and to lie in one array.
struct Viewer<'a> {
    package: &'a Package<'a>,
    /// The package has seen to PyTorch, and made any capsule.
    is_vetted: bool,
    last_class: Option<(Object, Source)>,
    /// What the last array lay in, which was no tensor.
    last_base: Option<Object>,
}

impl Viewer<'_> {
    fn source_of(&mut self, value: &Object) -> PyResult<Source> {
        let class = value.kind();
        match &self.last_class {
            Some((last, source)) if last.is(&class) => Ok(*source),
            _ => Ok(self.last_class.insert((class, self.package.source_of(value)?)).1),
        }
    }

    /// Whether an array's memory is not a tensor's.
    fn is_apart_from_torch(&mut self, array: &Object) -> PyResult<bool> {
        let base = array.get(name!(c"base"))?;
        if base.is_none() || self.last_base.as_ref().is_some_and(|last| last.is(&base)) {
            return Ok(true);
        }
        let mut outer = base.clone();
        let is_apart = loop {
            match if outer.is_none() { Source::Other } else { self.source_of(&outer)? } {
                Source::Array => outer = outer.get(name!(c"base"))?,
                source => break source != Source::Tensor,
            }
        };
        self.last_base = is_apart.then_some(base);
        Ok(is_apart)
    }

    /// `None` if it takes the package.
    fn view_of(&mut self, value: &Object, keep: Keep<'_>) -> PyResult<Option<View>> {
        let is_vetted = self.is_vetted;
        Ok(match self.source_of(value)? {
            Source::Array if !is_vetted && !self.is_apart_from_torch(value)? => None,
            Source::Array | Source::Buffer => {
                value.buffer().ok().and_then(|buffer| view_of_buffer(buffer, keep))
            }
            Source::View if is_vetted || value.get(name!(c"_tracked"))?.is_none() => {
                object_of::<tw_view>(value).ok().filter(|view| view.device().is_host())
            }
            Source::Capsule if is_vetted => {
                let (tensor, owner) =
                    (value.capsule_pointer(c"dltensor")?, keep(Held::Object(value.clone())));
                // SAFETY: a capsule of that name points to a DLPack tensor, and keeps that and its memory alive.
                unsafe { wrap(tensor.cast().as_ref(), true, owner) }
                    .ok()
                    .filter(|view| view.device().is_host())
            }
            _ => None,
        })
    }
}

impl Package<'_> {
    /// A batch that has only its views, and what keeps their memory.
    fn views_of(&self, values: &[Object], is_vetted: bool, lasts: Lasts) -> PyResult<Option<Batch>> {
        let (mut views, mut lent) = (Views::with_capacity(values.len()), SmallVec::new());
        let mut keep = |held| {
            if lasts != Lasts::Call {
                return Some(hold(held));
            }
            lent.push(held);
            None
        };
        let mut viewer = Viewer { package: self, is_vetted, last_class: None, last_base: None };
        for value in values {
            let Some(view) = viewer.view_of(value, &mut keep)? else { return Ok(None) };
            views.push(view);
        }
        Ok(Some(Batch { views, lent, ..Batch::default() }))
    }

    pub fn views(&self, batch: &Object, stream: &Object, Access { fills, lasts }: Access) -> PyResult<Batch> {
        let (keys, values) = self.batch(batch)?;
        if stream.is_none()
            && let Some(batch) = self.views_of(&values, false, lasts)?
        {
            return Ok(Batch { keys, ..batch });
        }
        // The package's errors name the keys.
        keys.iter().try_for_each(|key| self.key(key).map(drop))?;
        let (names, values) = (batch.tuple(keys.iter().cloned())?, batch.list(values.into_iter())?);
        let (fills, outlasts) = (batch.bool(fills)?, batch.bool(lasts == Lasts::Beyond)?);
        let some = |object: Object| (!object.is_none()).then_some(object);
        if stream.is_none()
            && let Some(vetted) = some(self.call(name!(c"vet"), &[&names, &values, &fills])?)
            && let Some(batch) = self.views_of(&vetted.at(0)?.entries::<Objects>()?, true, lasts)?
        {
            return Ok(Batch { keys, destinations: some(vetted.at(1)?), ..batch });
        }
        let wrapped = self.call(name!(c"wrap"), &[&names, &values, stream, &outlasts, &fills])?;
        let taken = || {
            let handles: Objects = wrapped.get(name!(c"handles"))?.entries()?;
            handles
                .iter()
                .map(|id| Ok(tw_view::from_id(id.as_u64().unwrap_or(0)).get()?))
                .collect::<PyResult<_>>()
        };
        let views = taken();
        wrapped.get(name!(c"__exit__"))?.call(&[])?;
        let (owners, destinations) = (wrapped.get(name!(c"owners"))?, wrapped.get(name!(c"destinations"))?);
        let (owners, destinations) = (Some(owners), some(destinations));
        Ok(Batch { keys, views: views?, owners, destinations, lent: SmallVec::new() })
    }
}
