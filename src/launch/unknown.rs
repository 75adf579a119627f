//! Signs of a launcher that we do not understand. Under one, each process would be a job of its own,
//! and every collective would succeed with that process's data alone.

use super::ancestry::{self, Process};
use crate::error::{Result, error};

/// Variables that number a process among others: of PMI and PMIx, IBM's JSM and POE, Cray's ALPS, Ascend's
/// and PaddlePaddle's launchers, DMLC, Kubernetes and Volcano, AWS Batch and Cloud TPU.
const RANKS: &[&str] = &[
    "RANK",
    "PMI_RANK",
    "PMI_ID",
    "PMIX_RANK",
    "MPIRUN_RANK",
    "MPI_RANK",
    "JSM_NAMESPACE_RANK",
    "MP_CHILD",
    "ALPS_APP_PE",
    "RANK_ID",
    "HOROVOD_RANK",
    "PADDLE_TRAINER_ID",
    "DMLC_WORKER_ID",
    "JOB_COMPLETION_INDEX",
    "LWS_WORKER_INDEX",
    "VC_TASK_INDEX",
    "AWS_BATCH_JOB_NODE_INDEX",
    "TPU_WORKER_ID",
];
/// Not a plain `_RANK`, which may as well be that of a matrix.
const RANK_ENDINGS: &[&str] =
    &["LOCAL_RANK", "GLOBAL_RANK", "WORLD_RANK", "NODE_RANK", "GROUP_RANK", "TASK_RANK", "RANKID"];
const SIZES: &[&str] = &["TENSORWIRE_SIZE", "PMI_SIZE", "RANK_SIZE", "FLUX_JOB_SIZE", "PADDLE_TRAINERS_NUM"];
const SIZE_ENDINGS: &[&str] = &["WORLD_SIZE", "NRANKS"];
/// Variables that only a launcher's children have, and that say nothing of their number.
const OTHERS: &[&str] = &["PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PALS_APID", "TORCHELASTIC_RUN_ID"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Sign {
    Rank(u32),
    Size(u32),
    Other,
}

impl Sign {
    fn of(own: &Process, name: &str) -> Option<Self> {
        let value = own.variable(name)?;
        let is_among = |names: &[&str], endings: &[&str]| {
            names.contains(&name) || endings.iter().any(|end| name.ends_with(end))
        };
        let has_twin = |ours: &str, theirs: &str| {
            name.strip_suffix(ours).is_some_and(|stem| own.variable(&format!("{stem}{theirs}")).is_some())
        };
        if is_among(RANKS, RANK_ENDINGS) || has_twin("_RANK", "_SIZE") {
            value.parse().ok().map(Self::Rank)
        } else if is_among(SIZES, SIZE_ENDINGS) || has_twin("_SIZE", "_RANK") {
            value.parse().ok().map(Self::Size)
        } else {
            OTHERS.contains(&name).then_some(Self::Other)
        }
    }

    fn shows_several_ranks(self) -> bool {
        matches!(self, Self::Rank(1..) | Self::Size(2..))
    }
}

/// Sorted by name.
fn signs(own: &Process) -> Vec<(&str, Sign)> {
    let sign = |name| Some((name, Sign::of(own, name)?));
    let mut signs: Vec<_> = own.variables.keys().map(String::as_str).filter_map(sign).collect();
    signs.sort_unstable_by_key(|&(name, _)| name);
    signs
}

fn refuse(signs: &[(&str, Sign)]) -> Result<()> {
    let names: Vec<_> = signs.iter().map(|&(name, _)| name).collect();
    Err(error!(
        InvalidArgument,
        "an unknown launcher seems to have started this process, since it has {}; set TENSORWIRE_RANK and \
         TENSORWIRE_SIZE in each process, to 0 and 1 for one that runs alone",
        names.join(", ")
    ))
}

/// For a process under no known launcher. A launcher that says that it has started only one is no matter.
pub(super) fn refuse_any_sign(own: &Process) -> Result<()> {
    let signs = signs(own);
    let is_alone = signs.iter().any(|&(name, sign)| sign == Sign::Size(1) && !name.contains("LOCAL"))
        && !signs.iter().any(|(_, sign)| sign.shows_several_ranks());
    if signs.is_empty() || is_alone { Ok(()) } else { refuse(&signs) }
}

/// For the only rank of a known launcher, `depth` processes up. That rank may have started others.
pub(super) fn refuse_inner_launcher(lineage: &[Process], depth: usize) -> Result<()> {
    let mut signs = signs(&lineage[0]);
    signs.retain(|&(name, sign)| sign.shows_several_ranks() && ancestry::depth(lineage, &[name]) < depth);
    if signs.is_empty() { Ok(()) } else { refuse(&signs) }
}
