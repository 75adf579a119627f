//! The launchers that we understand, and the variables that each gives a rank.

use std::fs::File;
use std::net::IpAddr;
use std::os::unix::fs::FileExt;

use super::ancestry::{self, Process};
use crate::error::{Result, ensure, error};

/// Slurm numbers its batch, interactive and external steps from here.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;
/// The process id and the machine of MVAPICH's `mpirun_rsh`.
const MPIRUN_RSH_IDS: &[&str] = &["MPIRUN_ID", "MPISPAWN_MPIRUN_HOST"];
/// Where the header of PALS's application file has the number of ranks, in all its versions.
const PALS_RANK_COUNT_OFFSET: u64 = 80;

pub(super) struct Launcher {
    pub name: &'static str,
    pub rank: &'static str,
    /// The first that is set counts.
    size: &'static [&'static str],
    /// Together they tell the job from any other that runs at the time.
    ids: &'static [&'static str],
    /// Given that the rank is set, whether this launcher has set it for a job.
    applies: fn(&Process) -> bool,
    /// `None` if its variables do not tell.
    pub on_one_machine: fn(&Process, u32) -> Option<bool>,
}

/// Where ancestry cannot tell which of two is the inner one, the earlier is.
const LAUNCHERS: [Launcher; 10] = [
    Launcher {
        name: "tensorwire-run",
        rank: "TENSORWIRE_RANK",
        size: &["TENSORWIRE_SIZE"],
        ids: &["TENSORWIRE_RUN_ID"],
        applies: |_| true,
        // `tensorwire run` names a node, so without one these were set by hand.
        on_one_machine: |own, _| Some(own.variable("TENSORWIRE_ADDRESS").is_none()),
    },
    Launcher {
        name: "torchrun",
        rank: "RANK",
        size: &["WORLD_SIZE"],
        // Not the restart count, which differs between machines.
        ids: &["MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"],
        applies: |own| own.variable("WORLD_SIZE").is_some(),
        on_one_machine: |own, size| {
            let is_local =
                |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
            equals(own, &["LOCAL_WORLD_SIZE"], size)
                .or(Some(own.variable("MASTER_ADDR").is_some_and(is_local)))
        },
    },
    Launcher {
        name: "openmpi",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        // Version 4's namespace has only 16 bits of its own. The other is random.
        ids: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        applies: |_| true,
        on_one_machine: |own, size| equals(own, &["OMPI_COMM_WORLD_LOCAL_SIZE"], size),
    },
    Launcher {
        name: "mpich",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        ids: &[],
        // `srun --mpi=pmi2` sets the other two as well.
        applies: |own| own.variable("MPI_LOCALNRANKS").is_some(),
        on_one_machine: |own, size| equals(own, &["MPI_LOCALNRANKS"], size),
    },
    Launcher {
        name: "mvapich",
        rank: "MVP_COMM_WORLD_RANK",
        size: &["MVP_COMM_WORLD_SIZE"],
        ids: MPIRUN_RSH_IDS,
        applies: |_| true,
        on_one_machine: |own, size| equals(own, &["MVP_COMM_WORLD_LOCAL_SIZE"], size),
    },
    Launcher {
        name: "mvapich2",
        rank: "MV2_COMM_WORLD_RANK",
        size: &["MV2_COMM_WORLD_SIZE"],
        ids: MPIRUN_RSH_IDS,
        applies: |_| true,
        on_one_machine: |own, size| equals(own, &["MV2_COMM_WORLD_LOCAL_SIZE"], size),
    },
    Launcher {
        name: "flux",
        rank: "FLUX_TASK_RANK",
        size: &["FLUX_JOB_SIZE"],
        // An id is unique only within one instance of Flux. The path names the instance too.
        ids: &["FLUX_JOB_ID", "FLUX_JOB_ID_PATH"],
        applies: |_| true,
        on_one_machine: |own, _| equals(own, &["FLUX_JOB_NNODES"], 1),
    },
    Launcher {
        name: "slurm",
        rank: "SLURM_PROCID",
        size: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"],
        ids: &["SLURM_JOB_ID", "SLURM_JOBID", "SLURM_STEP_ID", "SLURM_STEPID"],
        // A batch script, or the shell of `salloc`, has the variables of a rank 0 without being one.
        applies: |own| match number(own, &["SLURM_STEP_ID", "SLURM_STEPID"]) {
            Some(step) => step < SLURM_SPECIAL_STEPS,
            None => own.variable("SLURM_TASK_PID").is_none(),
        },
        on_one_machine: |own, _| {
            equals(own, &["SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"], 1)
        },
    },
    // Slurm and Flux set the variables of these two as well.
    Launcher {
        name: "pals",
        rank: "PALS_RANKID",
        // With PMIx it sets no size, but its file of the application has one.
        size: &["PMI_SIZE", "TENSORWIRE_SIZE"],
        ids: &["PALS_APID"],
        applies: |_| true,
        on_one_machine: |own, size| equals(own, &["PALS_LOCAL_SIZE"], size),
    },
    Launcher {
        name: "pmi",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        ids: &["PMI_JOBID", "PMI_KVSNAME"],
        applies: |own| own.variable("PMI_SIZE").is_some(),
        on_one_machine: |own, size| equals(own, &["PMI_LOCAL_SIZE"], size),
    },
];

/// The launcher whose variables the fewest ancestors share. `lineage` starts with this process.
pub(super) fn innermost(lineage: &[Process]) -> Option<&'static Launcher> {
    let own = &lineage[0];
    let present = |launcher: &&Launcher| own.variable(launcher.rank).is_some() && (launcher.applies)(own);
    LAUNCHERS.iter().filter(present).min_by_key(|launcher| launcher.depth(lineage))
}

fn number(process: &Process, names: &[&str]) -> Option<u32> {
    names.iter().find_map(|name| process.variable(name))?.parse().ok()
}

fn equals(process: &Process, names: &[&str], expected: u32) -> Option<bool> {
    number(process, names).map(|found| found == expected)
}

fn pals_size(own: &Process) -> Result<u32> {
    let mut count = [0; 4];
    let file = own.variable("PALS_APINFO").and_then(|path| File::open(path).ok());
    ensure!(
        file.is_some_and(|file| file.read_exact_at(&mut count, PALS_RANK_COUNT_OFFSET).is_ok()),
        InvalidArgument,
        "PALS_RANKID is set, but neither PMI_SIZE nor the file PALS_APINFO gives the number of ranks; set \
         TENSORWIRE_SIZE to it"
    );
    Ok(u32::from_ne_bytes(count))
}

impl Launcher {
    /// How many processes, from this one up, have this launcher's variables as this one has them.
    /// The next is the launcher itself.
    pub fn depth(&self, lineage: &[Process]) -> usize {
        let names: Vec<_> = [self.rank].iter().chain(self.size).chain(self.ids).copied().collect();
        ancestry::depth(lineage, &names)
    }

    pub fn rank_and_size(&self, own: &Process) -> Result<(u32, u32)> {
        let parse = |name: &str| {
            let value = own.variable(name).unwrap_or_default();
            value.parse().map_err(|_| error!(InvalidArgument, "{name} is {value:?}; expected a whole number"))
        };
        let rank = parse(self.rank)?;
        let (size_name, size) = match self.size.iter().find(|name| own.variable(name).is_some()) {
            Some(&name) => (name, parse(name)?),
            None if self.name == "pals" => ("the size in PALS_APINFO", pals_size(own)?),
            None => return Err(error!(InvalidArgument, "{} is set, but {} is not", self.rank, self.size[0])),
        };
        ensure!(rank < size, InvalidArgument, "{} is {rank}, but {size_name} is only {size}", self.rank);
        Ok((rank, size))
    }

    pub fn id(&self, own: &Process, itself: Option<&Process>) -> Option<String> {
        if self.ids.iter().any(|name| own.variable(name).is_some()) {
            return Some(format!("{:?}", self.ids.iter().map(|name| own.variable(name)).collect::<Vec<_>>()));
        }
        // MPICH gives no id, and asking its proxy for one would spoil a later `MPI_Init`. But the
        // proxy on every machine is told the same address of `mpirun`.
        itself?.arguments.iter().skip_while(|&argument| argument != "--control-port").nth(1).cloned()
    }
}
