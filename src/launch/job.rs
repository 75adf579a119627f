//! What the launchers' variables say of this process's job. Pure.

use std::net::IpAddr;

use super::ancestry::Process;
use crate::error::{Result, ensure, error};

/// Slurm numbers its batch, interactive and external steps from here.
const SLURM_SPECIAL_STEPS: u32 = 0xffff_fff0;

struct Launcher {
    name: &'static str,
    rank: &'static str,
    /// The first that is set counts.
    size: &'static [&'static str],
    /// Together they tell the job from any other that runs at the time.
    ids: &'static [&'static str],
    /// Given that the rank is set, whether this launcher has set it for a job.
    applies: fn(&Process) -> bool,
    on_one_machine: fn(&Process, u32) -> bool,
}

/// Where ancestry cannot tell which of two is the inner one, the earlier is.
const LAUNCHERS: [Launcher; 5] = [
    Launcher {
        name: "tensorwire-run",
        rank: "TENSORWIRE_RANK",
        size: &["TENSORWIRE_SIZE"],
        ids: &["TENSORWIRE_RUN_ID"],
        applies: |_| true,
        // `tensorwire run` names a node, so without one these were set by hand.
        on_one_machine: |own, _| own.variable("TENSORWIRE_ADDRESS").is_none(),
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
            let all_here = number(own, &["LOCAL_WORLD_SIZE"]).map(|local| local == size);
            all_here.unwrap_or_else(|| own.variable("MASTER_ADDR").is_some_and(is_local))
        },
    },
    Launcher {
        name: "openmpi",
        rank: "OMPI_COMM_WORLD_RANK",
        size: &["OMPI_COMM_WORLD_SIZE"],
        // Version 4's namespace has only 16 bits of its own. The other is random.
        ids: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
        applies: |_| true,
        on_one_machine: |own, size| number(own, &["OMPI_COMM_WORLD_LOCAL_SIZE"]) == Some(size),
    },
    Launcher {
        name: "mpich",
        rank: "PMI_RANK",
        size: &["PMI_SIZE"],
        ids: &[],
        // `srun --mpi=pmi2` sets the other two as well.
        applies: |own| own.variable("MPI_LOCALNRANKS").is_some(),
        on_one_machine: |own, size| number(own, &["MPI_LOCALNRANKS"]) == Some(size),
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
            number(own, &["SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"]) == Some(1)
        },
    },
];

fn number(process: &Process, names: &[&str]) -> Option<u32> {
    names.iter().find_map(|name| process.variable(name))?.parse().ok()
}

impl Launcher {
    /// How many processes, from this one up, have this launcher's variables as this one has them.
    /// The next is the launcher itself.
    fn depth(&self, lineage: &[Process]) -> usize {
        let names = || [self.rank].into_iter().chain(self.size.iter().chain(self.ids).copied());
        let same =
            |process: &&Process| names().all(|name| process.variable(name) == lineage[0].variable(name));
        lineage.iter().take_while(same).count()
    }

    fn rank_and_size(&self, own: &Process) -> Result<(u32, u32)> {
        let size_name = self.size.iter().find(|name| own.variable(name).is_some()).unwrap_or(&self.size[0]);
        let [rank, size] = [self.rank, size_name].map(|name| {
            let value = own.variable(name);
            let value =
                value.ok_or_else(|| error!(InvalidArgument, "{} is set, but {name} is not", self.rank))?;
            value
                .parse::<u32>()
                .map_err(|_| error!(InvalidArgument, "{name} is {value:?}; expected a whole number"))
        });
        let (rank, size) = (rank?, size?);
        ensure!(rank < size, InvalidArgument, "{} is {rank}, but {size_name} is only {size}", self.rank);
        Ok((rank, size))
    }

    fn id(&self, own: &Process, itself: Option<&Process>) -> Option<String> {
        if self.ids.iter().any(|name| own.variable(name).is_some()) {
            return Some(format!("{:?}", self.ids.iter().map(|name| own.variable(name)).collect::<Vec<_>>()));
        }
        // MPICH gives no id, and asking its proxy for one would spoil a later `MPI_Init`. But the
        // proxy on every machine is told the same address of `mpirun`.
        itself?.arguments.iter().skip_while(|&argument| argument != "--control-port").nth(1).cloned()
    }
}

#[derive(Debug)]
pub(super) struct Job {
    pub launcher: &'static str,
    pub rank: u32,
    pub size: u32,
    pub on_one_machine: bool,
    /// `TENSORWIRE_JOB`.
    given_name: Option<String>,
    /// The same on all ranks.
    id: Option<String>,
}

impl Job {
    /// The job of the innermost launcher. `lineage` starts with this process.
    pub fn find(lineage: &[Process], machine: u64) -> Result<Self> {
        let own = &lineage[0];
        let present = |launcher: &&Launcher| own.variable(launcher.rank).is_some() && (launcher.applies)(own);
        let Some(launcher) = LAUNCHERS.iter().filter(present).min_by_key(|launcher| launcher.depth(lineage))
        else {
            let id = Some(format!("{machine} {}", own.id));
            return Ok(Self {
                launcher: "alone",
                rank: 0,
                size: 1,
                on_one_machine: true,
                given_name: None,
                id,
            });
        };
        let (rank, size) = launcher.rank_and_size(own)?;
        let on_one_machine = size == 1 || (launcher.on_one_machine)(own, size);
        let itself = lineage.get(launcher.depth(lineage));
        let mut id = launcher.id(own, itself);
        if on_one_machine {
            // An id such as `localhost:29500` may be in use on another machine of the same node.
            id = id.or_else(|| Some(itself?.id.clone())).map(|id| format!("{machine} {id}"));
        }
        let given_name = own.variable("TENSORWIRE_JOB").map(Into::into);
        Ok(Self { launcher: launcher.name, rank, size, on_one_machine, given_name, id })
    }

    pub fn group_name(&self) -> Result<String> {
        let made = |id: &String| format!("{}-{}", self.launcher, &blake3::hash(id.as_bytes()).to_hex()[..16]);
        self.given_name.clone().or_else(|| self.id.as_ref().map(made)).ok_or_else(|| {
            error!(
                InvalidArgument,
                "nothing tells this job of {} from others; give all of its ranks one name in TENSORWIRE_JOB",
                self.launcher
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLURM: &str = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_NNODES=2 SLURM_JOB_ID=7 SLURM_STEP_ID=0";
    const TORCH: &str = "RANK=5 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=1";
    const MPICH: &str = "PMI_RANK=2 PMI_SIZE=3 MPI_LOCALNRANKS=1";
    const OURS: &str = "TENSORWIRE_RANK=0 TENSORWIRE_SIZE=4 TENSORWIRE_RUN_ID=x";

    /// Each process, from the outermost, adds these variables and arguments to its parent's variables.
    fn job_on(machine: u64, chain: &[&str]) -> Result<Job> {
        let mut lineage = vec![Process::default()];
        for words in chain {
            let mut variables = lineage[0].variables.clone();
            let pairs = words.split(' ').filter_map(|word| word.split_once('='));
            variables.extend(pairs.map(|(name, value)| (name.into(), value.into())));
            let arguments = words.split(' ').map(Into::into).collect();
            lineage.insert(0, Process { id: words.to_string(), arguments, variables });
        }
        Job::find(&lineage, machine)
    }

    fn place(chain: &[&str]) -> (&'static str, u32, u32, bool) {
        let job = job_on(0, chain).unwrap();
        (job.launcher, job.rank, job.size, job.on_one_machine)
    }

    fn name(machine: u64, chain: &[&str]) -> String {
        job_on(machine, chain).unwrap().group_name().unwrap()
    }

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(place(&[SLURM]), ("slurm", 1, 2, false));
        assert_eq!(place(&[SLURM, TORCH, "wrapper"]), ("torchrun", 5, 8, false));
        assert_eq!(place(&[OURS, MPICH]), ("mpich", 2, 3, false));
        assert_eq!(place(&[TORCH, SLURM, "wrapper"]), ("slurm", 1, 2, false));
        assert_eq!(place(&[MPICH, OURS]), ("tensorwire-run", 0, 4, true));
        assert_eq!(place(&[&format!("{SLURM} {TORCH}")]).0, "torchrun");
        assert_eq!(place(&[&format!("{SLURM} PMI_RANK=1 PMI_SIZE=2")]).0, "slurm");
    }

    #[test]
    fn a_batch_script_and_a_stray_variable_are_no_launch() {
        let batch = "SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_JOB_ID=7 SLURM_TASK_PID=99";
        for variables in [batch, &format!("{batch} SLURM_STEP_ID=4294967290"), "RANK=captain", ""] {
            assert_eq!(place(&[variables]), ("alone", 0, 1, true), "{variables}");
        }
        let step = "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_NNODES=4";
        assert_eq!(place(&[batch, step]), ("slurm", 0, 2, true));
    }

    #[test]
    fn ranks_of_one_job_share_a_name_and_other_jobs_do_not() {
        assert_eq!(name(0, &[TORCH]), name(1, &[&TORCH.replace("RANK=5", "RANK=0")]));
        assert_ne!(name(0, &[TORCH]), name(0, &[&TORCH.replace("PORT=1", "PORT=2")]));
        assert_ne!(name(0, &[SLURM]), name(0, &[&SLURM.replace("STEP_ID=0", "STEP_ID=1")]));
        let local = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500";
        assert_ne!(name(0, &[local]), name(1, &[local]));

        let proxy = |machine, arguments| name(machine, &[arguments, MPICH, "wrapper"]);
        assert_eq!(proxy(0, "--control-port a:1 --proxy-id 0"), proxy(1, "--control-port a:1 --proxy-id 1"));
        assert_ne!(proxy(0, "--control-port a:1"), proxy(0, "--control-port a:2"));
        let by_hand = "TENSORWIRE_RANK=0 TENSORWIRE_SIZE=2";
        assert_ne!(name(0, &["one shell", by_hand]), name(0, &["another", by_hand]));
        assert_eq!(name(0, &["TENSORWIRE_JOB=mine", MPICH]), "mine");
    }

    #[test]
    fn an_error_names_the_variable() {
        for (variables, words) in [
            ("TENSORWIRE_RANK=0", "TENSORWIRE_SIZE is not"),
            ("RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""),
            ("SLURM_PROCID=2 SLURM_NTASKS=2", "SLURM_PROCID is 2, but SLURM_NTASKS is only 2"),
            (MPICH, "TENSORWIRE_JOB"),
        ] {
            let error = job_on(0, &[variables]).and_then(|job| job.group_name()).unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
    }
}
