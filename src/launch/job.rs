//! This process's job: its rank and size, and a name that all its ranks share.

use super::ancestry::Process;
use super::{launchers, unknown};
use crate::error::{Result, error};

#[derive(Debug)]
pub(super) struct Job {
    pub launcher: &'static str,
    pub rank: u32,
    pub size: u32,
    pub on_one_machine: bool,
    /// The same on all ranks. An error if nothing tells this job from others.
    pub group_name: Result<String>,
}

impl Job {
    /// The job of the innermost launcher. `lineage` starts with this process.
    ///
    /// `has_started` tells whether a process has started so many ranks, which have the named variable. It is
    /// asked only where the variables do not tell whether the job is on one machine, and that matters.
    pub fn find(
        lineage: &[Process],
        machine: u64,
        names_a_node: bool,
        has_started: impl FnOnce(&Process, u32, &str) -> bool,
    ) -> Result<Self> {
        let own = &lineage[0];
        let Some(launcher) = launchers::innermost(lineage) else {
            unknown::refuse_any_sign(own)?;
            let group_name = Ok(made_up_name("alone", &format!("{machine} {}", own.id)));
            return Ok(Self { launcher: "alone", rank: 0, size: 1, on_one_machine: true, group_name });
        };
        let (rank, size) = launcher.rank_and_size(own)?;
        let depth = launcher.depth(lineage);
        let set_by_hand = launcher.rank == "TENSORWIRE_RANK" && own.variable("TENSORWIRE_RUN_ID").is_none();
        if size == 1 && !set_by_hand {
            unknown::refuse_inner_launcher(lineage, depth)?;
        }
        let itself = lineage.get(depth);
        let mut id = launcher.id(own, itself);
        let given_name: Option<String> = own.variable("TENSORWIRE_JOB").map(Into::into);
        let location_matters = !names_a_node || (id.is_none() && given_name.is_none());
        let on_one_machine = size == 1
            || (launcher.on_one_machine)(own, size).unwrap_or_else(|| {
                location_matters && itself.is_some_and(|itself| has_started(itself, size, launcher.rank))
            });
        if on_one_machine {
            // An id such as `localhost:29500` may be in use on another machine of the same node.
            id = id.or_else(|| Some(itself?.id.clone())).map(|id| format!("{machine} {id}"));
        }
        let group_name = given_name.or_else(|| Some(made_up_name(launcher.name, &id?))).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{} is set, but nothing tells this job from others; give all of its ranks one name in \
                 TENSORWIRE_JOB",
                launcher.rank
            )
        });
        Ok(Self { launcher: launcher.name, rank, size, on_one_machine, group_name })
    }
}

/// `id` is the launcher's id of the job.
fn made_up_name(launcher: &str, id: &str) -> String {
    format!("{launcher}-{}", &blake3::hash(id.as_bytes()).to_hex()[..16])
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
        Job::find(&lineage, machine, true, |launcher, _, _| launcher.id == "started all")
    }

    fn place(chain: &[&str]) -> (&'static str, u32, u32, bool) {
        let job = job_on(0, chain).unwrap();
        (job.launcher, job.rank, job.size, job.on_one_machine)
    }

    fn name(machine: u64, chain: &[&str]) -> String {
        job_on(machine, chain).unwrap().group_name.unwrap()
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
    fn pmi_flux_pals_and_mvapich_are_understood() {
        let (pmi, pals) = ("PMI_RANK=1 PMI_SIZE=4", "PALS_RANKID=1 PALS_LOCAL_SIZE=2 PALS_APID=a");
        let flux = "FLUX_TASK_RANK=1 FLUX_JOB_SIZE=4 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f1";
        assert_eq!(place(&[&format!("{pmi} PMI_JOBID=9")]), ("pmi", 1, 4, false));
        assert_eq!(place(&["started all", pmi, "wrapper"]), ("pmi", 1, 4, true));
        assert_eq!(place(&[&format!("{flux} {pmi} {pals}")]), ("flux", 1, 4, true));
        assert_eq!(place(&[&format!("{pals} {pmi}")]), ("pals", 1, 4, false));
        assert_eq!(place(&["TENSORWIRE_SIZE=2", pals]), ("pals", 1, 2, true));
        assert_eq!(place(&[&format!("{SLURM} {pals}")]).0, "slurm");
        for (prefix, launcher) in [("MV2", "mvapich2"), ("MVP", "mvapich")] {
            let rsh =
                "@_COMM_WORLD_RANK=3 @_COMM_WORLD_SIZE=4 @_COMM_WORLD_LOCAL_SIZE=2 MPIRUN_ID=77 PMI_ID=3";
            assert_eq!(place(&[&rsh.replace('@', prefix)]), (launcher, 3, 4, false));
        }
        assert_ne!(name(0, &[flux]), name(0, &[&flux.replace("f1", "f2")]));
        assert_eq!(name(0, &[pmi, pals]), name(1, &[pmi, &pals.replace("ID=1", "ID=2")]));
    }

    #[test]
    fn the_size_of_a_pals_job_comes_from_its_file() {
        /// The start of the file, as Slurm and Flux write it too: a size, an offset and a count for each table.
        #[repr(C)]
        struct Header(i32, usize, usize, usize, i32, usize, usize, i32, usize, usize, i32);
        let mut bytes = vec![0xff; size_of::<Header>()];
        bytes[std::mem::offset_of!(Header, 10)..][..4].copy_from_slice(&24i32.to_ne_bytes());
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        let pals =
            format!("PALS_RANKID=13 PALS_LOCAL_SIZE=12 PMIX_RANK=13 PALS_APINFO={}", file.path().display());
        assert_eq!(place(&[&pals]), ("pals", 13, 24, false));
    }

    #[test]
    fn a_sign_of_another_launcher_is_an_error_unless_the_rank_is_given() {
        let one_task = SLURM.replace("PROCID=1 SLURM_NTASKS=2", "PROCID=0 SLURM_NTASKS=1");
        for sign in [
            "PMIX_RANK=0",
            "PMI_ID=1",
            "PMI_FD=5",
            "RANK=0",
            "LOCAL_RANK=0",
            "WORLD_SIZE=2",
            "TENSORWIRE_SIZE=2",
            "JSM_NAMESPACE_RANK=0",
            "ALPS_APP_PE=3",
            "RANK_ID=0",
            "JOB_COMPLETION_INDEX=0",
            "ACME_NODE_RANK=0",
            "ACME_RANK=0 ACME_SIZE=2",
        ] {
            let error = job_on(0, &[sign]).unwrap_err();
            let named = sign.split('=').next().unwrap();
            assert!(error.message().contains(named), "{error}");
            assert!(error.message().contains("TENSORWIRE_RANK"), "{error}");
            assert_eq!(place(&["TENSORWIRE_RANK=0 TENSORWIRE_SIZE=1", sign]).1, 0);
        }
        assert!(job_on(0, &[&one_task, "HOROVOD_RANK=0 HOROVOD_SIZE=4"]).is_err());
        assert_eq!(place(&[&one_task, "LOCAL_RANK=0"]).0, "slurm");
        for harmless in ["LORA_RANK=8", "LOCAL_RANK=-1", "WORLD_SIZE=1", "HOROVOD_RANK=0 HOROVOD_SIZE=1"] {
            assert_eq!(place(&[harmless]).0, "alone", "{harmless}");
        }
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
            ("PMI_RANK=0 PMI_SIZE=2", "TENSORWIRE_JOB"),
            ("PMI_RANK=0", "it has PMI_RANK;"),
            ("PALS_RANKID=0 PALS_LOCAL_SIZE=2", "set TENSORWIRE_SIZE"),
        ] {
            let error = job_on(0, &[variables]).and_then(|job| job.group_name).unwrap_err();
            assert!(error.message().contains(words), "{error}");
        }
    }
}
