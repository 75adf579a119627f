//! Views of caller memory, and tensors of our own.
//!
//! A view joins a `layout` to whatever keeps its memory alive. Neither type hands out references to
//! the bytes, since a fetch may be writing them. The library reaches them only through `copy`, the kernel
//! or a device, all of which are atomic for each byte, so sharing a view between threads is sound.

use std::any::Any;
use std::sync::Arc;

use super::device::{DeviceAllocation, Direction, Readiness, ensure_host};
use super::heap::Allocation;
use super::{Area, AreaKind, Segment, copy};
use crate::error::{Result, ensure};
use crate::layout::{DType, Destinations, Device, Layout, Spec};

/// Keeps a view's memory alive. It is dropped, on any thread, once no view, offer or op uses it.
pub type Owner = Arc<dyn Any + Send + Sync>;

#[derive(Debug, Default)]
pub(super) struct Backing {
    // The first two own registrations, and so drop before whatever owns the memory.
    /// The caller's host memory, unless that lies in a segment or in `parts`.
    pub area: Option<Area>,
    /// For device memory, those that hold it, by id.
    pub allocations: Vec<Arc<DeviceAllocation>>,
    /// Those of the views that were joined.
    pub parts: Vec<Arc<Backing>>,
    pub owner: Option<Owner>,
    pub _allocation: Option<Arc<Allocation>>,
    /// The segments that hold all of the memory; none if any of it lies elsewhere.
    pub segments: Vec<Arc<Segment>>,
}

impl Backing {
    fn list_areas<'a>(&'a self, areas: &mut Vec<&'a Area>) {
        areas.extend(self.area.iter().chain(self.segments.iter().map(|segment| &segment.area)));
        areas.extend(self.allocations.iter().map(|allocation| &allocation.area));
        if self.segments.is_empty() && self.allocations.is_empty() {
            self.parts.iter().for_each(|part| part.list_areas(areas));
        }
    }
}

#[derive(Debug)]
pub(super) struct Inner {
    pub layout: Layout,
    pub writable: bool,
    pub backing: Arc<Backing>,
    pub readiness: Readiness,
}

/// Memory with a dtype and a logical shape. Clones are cheap, and share the memory.
///
/// Any threads and ops may use it at once. Each access is atomic for each byte, and in no order: where two
/// overlap, each byte has one of the values that were written to it.
#[derive(Debug, Clone)]
pub struct View(pub(super) Arc<Inner>);

impl View {
    pub(super) fn new(layout: Layout, writable: bool, backing: Arc<Backing>, readiness: Readiness) -> Self {
        Self(Arc::new(Inner { layout, writable, backing, readiness }))
    }

    /// A tensor in host memory at `data`, row-major unless `strides_bytes` says otherwise.
    ///
    /// Memory inside a [`Tensor`] is recognised by its address: the view keeps it alive, and readers
    /// on the same machine map it.
    ///
    /// # Safety
    /// Every element must stay readable, and writable if `writable`, until `owner` is dropped, or
    /// else until this view and all views, offers and ops made from it have ended. While an op or
    /// [`copy_from`](Self::copy_from) writes the memory, no reference to it may be live, and while anything made
    /// from this view reads it, no mutable one. Other accesses that race with those must be atomic for each byte.
    pub unsafe fn from_raw(
        data: *mut u8,
        dtype: DType,
        shape: &[u64],
        strides_bytes: Option<&[i64]>,
        writable: bool,
        owner: Option<Owner>,
    ) -> Result<Self> {
        let layout = Layout::strided(data.expose_provenance() as u64, dtype, shape, strides_bytes)?;
        let bounds = layout.bounds();
        let allocation = Allocation::containing(&bounds);
        let area = allocation.is_none().then(|| Area::new(bounds, writable, AreaKind::Caller));
        if allocation.is_none() && layout.len_bytes() > 0 {
            ensure_host(data.addr() as u64)?;
        }
        let segments = allocation.iter().map(|allocation| Arc::clone(&allocation.segment)).collect();
        let backing = Backing { area, owner, _allocation: allocation, segments, ..Backing::default() };
        Ok(Self::new(layout, writable, Arc::new(backing), Readiness::default()))
    }

    /// A read-only, row-major tensor that is all of `bytes`.
    pub fn from_bytes(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        dtype: DType,
        shape: &[u64],
    ) -> Result<Self> {
        let owner = Arc::new(bytes);
        let bytes: &[u8] = (*owner).as_ref();
        let (data, len) = (bytes.as_ptr(), bytes.len() as u64);
        let spec = Spec { dtype, shape: shape.into(), raw: false };
        ensure!(spec.checked_bytes()? == len, InvalidArgument, "{len} bytes are not {spec}");
        // SAFETY: the view covers exactly the slice, never writes it, and owns what it was borrowed from.
        unsafe { Self::from_raw(data.cast_mut(), dtype, shape, None, false, Some(owner)) }
    }

    /// Layers of one dtype and shape, anywhere in memory, under a new leading dimension.
    pub fn stack(layers: &[Self]) -> Result<Self> {
        Self::join(layers, Layout::stack)
    }

    /// The raw bytes of each part in turn. The parts may differ in size, dtype and strides.
    pub fn concat(parts: &[Self]) -> Result<Self> {
        Self::join(parts, Layout::concat)
    }

    fn join(parts: &[Self], combine: fn(&[&Layout]) -> Result<Layout>) -> Result<Self> {
        let layout = combine(&parts.iter().map(Self::layout).collect::<Vec<_>>())?;
        let mut segments = Vec::new();
        if parts.iter().all(|part| !part.segments().is_empty()) {
            segments.extend(parts.iter().flat_map(Self::segments).cloned());
            segments.sort_unstable_by_key(|segment| segment.id);
            segments.dedup_by_key(|segment| segment.id);
        }
        let mut allocations: Vec<_> = parts.iter().flat_map(Self::allocations).cloned().collect();
        allocations.sort_unstable_by_key(|allocation| allocation.id);
        allocations.dedup_by_key(|allocation| allocation.id);
        let on_device = parts.iter().filter(|part| part.accelerator().is_some());
        let readiness = Readiness::of_all(on_device.map(Self::readiness));
        let owners: Vec<_> = parts.iter().map(|part| Arc::clone(&part.0.backing)).collect();
        let backing = Arc::new(Backing { parts: owners, segments, allocations, ..Backing::default() });
        Ok(Self::new(layout, parts.iter().all(Self::is_writable), backing, readiness))
    }

    /// All of a segment.
    pub(super) fn of_segment(segment: Arc<Segment>) -> Result<Self> {
        let layout =
            Layout::strided(segment.mapping.address(), DType::U8, &[segment.mapping.len_bytes()], None)?;
        let backing = Arc::new(Backing { segments: vec![segment], ..Backing::default() });
        Ok(Self::new(layout, true, backing, Readiness::default()))
    }

    /// One entry of the leading dimension, without that dimension.
    pub fn layer(&self, index: u64) -> Result<Self> {
        self.derive(self.layout().layer(index))
    }

    /// The listed entries of `axis`, in the order of the list. It costs O(`ids`).
    ///
    /// For a paged cache, stack the layers once and count the new leading dimension in `axis`.
    pub fn blocks(&self, ids: &[i64], axis: usize) -> Result<Self> {
        self.derive(self.layout().blocks(ids, axis))
    }

    /// This view as the box at `origin` of a tensor of shape `of`.
    pub fn shard(&self, origin: &[u64], of: &[u64]) -> Result<Self> {
        self.derive(self.layout().shard(origin, of))
    }

    /// `length` of this view's own bytes in row-major order, from `offset`, matching any dtype and shape.
    ///
    /// A fetch with a `source_offset` reads that range of the offer; without one the sizes must be equal.
    pub fn raw(&self, offset: u64, length: Option<u64>, source_offset: Option<u64>) -> Result<Self> {
        self.derive(self.layout().raw(offset, length, source_offset))
    }

    /// Every derived layout names a subset of this one's bytes, so the same backing serves.
    pub(super) fn derive(&self, layout: Result<Layout>) -> Result<Self> {
        Ok(Self::new(layout?, self.0.writable, Arc::clone(&self.0.backing), self.0.readiness.clone()))
    }

    /// The type of its elements; `uint8` if it is raw.
    pub fn dtype(&self) -> DType {
        self.layout().dtype()
    }

    /// Its own shape, which for a shard is not that of the whole tensor.
    pub fn shape(&self) -> &[u64] {
        self.layout().shape()
    }

    /// Where it starts in the whole tensor; zeros unless it is a shard.
    pub fn origin(&self) -> Vec<u64> {
        self.layout().footprint().region.origin.to_vec()
    }

    /// The shape of the whole tensor; its own unless it is a shard.
    pub fn whole_shape(&self) -> Vec<u64> {
        self.layout().footprint().spec.shape.to_vec()
    }

    /// Whether it is raw bytes, which match any dtype and shape.
    pub fn is_raw(&self) -> bool {
        self.layout().is_raw()
    }

    /// The size of its elements together.
    pub fn len_bytes(&self) -> u64 {
        self.layout().len_bytes()
    }

    /// Whether it can be the destination of a fetch.
    pub fn is_writable(&self) -> bool {
        self.0.writable
    }

    /// A copy of its elements in row-major order. While something writes them, it mixes old and new bytes.
    ///
    /// # Panics
    /// If its device fails; see [`try_to_vec`](Self::try_to_vec).
    pub fn to_vec(&self) -> Vec<u8> {
        self.try_to_vec().expect("the view's device failed")
    }

    /// [`to_vec`](Self::to_vec), with a device's failure as an error. Device memory waits for its stream.
    pub fn try_to_vec(&self) -> Result<Vec<u8>> {
        let len = self.len_bytes() as usize;
        let mut bytes = Vec::with_capacity(len);
        // SAFETY: the vector has that room, and the copy fills it.
        unsafe {
            self.copy_to(bytes.as_mut_ptr())?;
            bytes.set_len(len);
        }
        Ok(bytes)
    }

    /// [`to_vec`](Self::to_vec), into memory that need not be initialised.
    ///
    /// # Safety
    /// `target` is writable for `len_bytes`, and lies outside this view.
    pub(crate) unsafe fn copy_to(&self, target: *mut u8) -> Result<()> {
        if !self.device().is_host() {
            // SAFETY: the caller's contract.
            return unsafe { self.copy_staged(Direction::ToHost, target.expose_provenance() as u64) };
        }
        // SAFETY: this view keeps its memory readable, and the caller vouches for the target. A clone or an op
        // may be writing the view, but only through `copy` or the kernel, so that is no data race.
        unsafe { copy::pack(self.layout(), target.expose_provenance() as u64) };
        Ok(())
    }

    /// Overwrites its elements in row-major order. Whatever reads them meanwhile, such as the reader of an
    /// offer, gets a mix of old and new bytes.
    pub fn copy_from(&self, bytes: &[u8]) -> Result<()> {
        let (given, len) = (bytes.len() as u64, self.len_bytes());
        ensure!(self.is_writable(), InvalidArgument, "the view is read-only");
        ensure!(given == len, InvalidArgument, "{given} bytes do not fit a view of {len}");
        let source = bytes.as_ptr().expose_provenance() as u64;
        if !self.device().is_host() {
            // SAFETY: the slice has the view's size, and the view is writable.
            return unsafe { self.copy_staged(Direction::ToDevice, source) };
        }
        // SAFETY: the source is the slice, and this view keeps its memory writable. A clone or an op may be
        // using the view, but only through `copy` or the kernel, so that is no data race.
        unsafe { copy::unpack(source, self.layout()) };
        Ok(())
    }

    /// Judging by their bounds alone.
    pub(crate) fn may_overlap(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.layout().bounds(), other.layout().bounds());
        self.device() == other.device() && ours.start < theirs.end && theirs.start < ours.end
    }

    /// Whether the two share no byte.
    pub(crate) fn is_apart_from(&self, other: &Self) -> Result<bool> {
        if !self.may_overlap(other) {
            return Ok(true);
        }
        let mut both = Destinations::default();
        both.push(self.layout());
        both.push(other.layout());
        Ok(both.find_overlap()?.is_none())
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.0.layout
    }

    /// Ranges that hold all of its memory, and perhaps more. Views derived from it have the same.
    pub(crate) fn areas(&self) -> Vec<&Area> {
        let mut areas = Vec::new();
        self.0.backing.list_areas(&mut areas);
        areas
    }

    /// Equal for living views that were derived from the same one.
    pub(crate) fn memory_id(&self) -> usize {
        Arc::as_ptr(&self.0.backing).addr()
    }

    pub(crate) fn segments(&self) -> &[Arc<Segment>] {
        let segments = &self.0.backing.segments[..];
        if segments.iter().any(|segment| segment.is_inherited()) { &[] } else { segments }
    }
}

/// Row-major memory that readers on the same machine map, which is the fastest way to read it.
///
/// Clones share the memory. What a forked child writes to it stays in that child.
#[derive(Debug, Clone)]
pub struct Tensor {
    view: View,
    address: u64,
}

impl Tensor {
    /// Allocates one. Its contents are unspecified.
    pub fn empty(dtype: DType, shape: &[u64]) -> Result<Self> {
        let allocation = Allocation::new(Spec { dtype, shape: shape.into(), raw: false }.checked_bytes()?)?;
        // SAFETY: the allocation holds the whole tensor, and is its owner.
        unsafe { Self::on(Device::Cpu, allocation.addresses.start, dtype, shape, true, allocation) }
    }

    /// # Safety
    /// As for [`View::from_raw`].
    pub(super) unsafe fn on(
        device: Device,
        address: u64,
        dtype: DType,
        shape: &[u64],
        writable: bool,
        owner: Owner,
    ) -> Result<Self> {
        // SAFETY: the caller's contract.
        let view = unsafe { View::from_device(device, address, dtype, shape, None, writable, Some(owner)) }?;
        Ok(Self { view, address })
    }

    /// False for a value that is pinned in the store.
    pub fn is_writable(&self) -> bool {
        self.view.is_writable()
    }

    /// All of it.
    pub fn view(&self) -> View {
        self.view.clone()
    }

    /// The address of its first byte on its device: never null, and aligned to 64 bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        self.address as *mut u8
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype()
    }

    /// Its shape.
    pub fn shape(&self) -> &[u64] {
        self.view.shape()
    }

    /// The size of its elements together.
    pub fn len_bytes(&self) -> u64 {
        self.view.len_bytes()
    }
}
