"""What a scheduler did to a job, or would not do."""

from outboard.explain.causes.base import Cause, Sign, Weight

_STARTED = (
    "(has been allocated resources|Granted job allocation|Successfully assigned|Step created)"
)

CAUSES = (
    Cause(
        "walltime-exceeded",
        "The job reached its time limit, and the scheduler ended it.",
        fault="scheduler",
        retry="no",
        remedies=(
            "Ask for more time, or save checkpoints and resume from the last in a new job.",
            "A job from `outboard job new --requeue N` sends each rank SIGUSR1 before the limit, "
            "so that it can save, and is queued again at most N times.",
        ),
        signs=(
            "DUE TO TIME LIMIT",
            "this job is timed-out",
            Sign("State TIMEOUT", line=r"State[=:] ?TIMEOUT"),
            "(job killed: (walltime|cput)|walltime # exceeded limit|exceeded (|hard )wallclock "
            "(limit|time))",
            "(TERM_RUNLIMIT|has exceeded its time limit|Job was active longer than specified "
            "deadline|enforced h_rt)",
            Sign("Exit_status=-(28|29)", line="Exit_status"),  # PBS's codes for its time limits.
            Sign("TIMEOUT 0:0", line=r"^\d[\d_]*[ |].*[ |]TIMEOUT[ |]+0:0"),  # A row of sacct.
        ),
        can_follow=True,
    ),
    Cause(
        "job-preempted",
        "The scheduler took the job's nodes away. The job did nothing wrong.",
        fault="scheduler",
        retry="yes",
        remedies=(
            "Resume from the last checkpoint. `outboard job why ID` says whether the scheduler has "
            "queued the job again: if not, submit it again.",
            "A job from `outboard job new --requeue N` passes the scheduler's warning to each rank "
            "as SIGUSR1, and is queued again. `--qos` can choose a class that is not preempted.",
        ),
        signs=(
            "DUE TO (PREEMPTION|JOB REQUEUE)",
            "(TERM_PREEMPT|has been preempted|Preempted by (|a )(pod|higher))",
            "(job preempted|this job is preempted)",
        ),
        can_follow=True,
        explains=("job-hung",),
    ),
    Cause(
        "node-failure",
        "A node failed, or could not start the job. The job did nothing wrong.",
        fault="scheduler",
        retry="node",
        remedies=(
            "Submit it again without that node, as with `sbatch --exclude=NODE`, and resume from "
            "the last checkpoint.",
            "Tell the administrator the job's id, the node and the time. `outboard job why ID` "
            "shows the scheduler's record.",
        ),
        signs=(
            "(DUE TO NODE FAILURE|error: Node failure on)",
            Sign("NODE_FAIL", line=r"(^|[\s=|])NODE_FAIL\b", unless="mail|,NODE_FAIL|NODE_FAIL,"),
            Sign(
                "(Task launch for … failed on node|Application launch failed)",
                unless="Unable to layout|Invalid generic|Invalid job id|already",
            ),
            "execve: … slurm_script: (No such file|Permission denied)",
            "(Job credential expired|Invalid job credential|slurmstepd failed to send return code)",
            "(Prolog (|launch )failure|Prolog hung on node|Job prolog failed|"
            "launch failed requeued "
            "held|Something is wrong with the boot of the nodes|Slurmd could not (execve|connect))",
            Sign("Munge (encode|decode) failed", Weight.SYMPTOM),
            # A negative status is PBS's own code, and no signal.
            Sign("Exit_status=-(1|2|3|4|5|6|7|8|9|14|20)", line="Exit_status"),
            "(Job cannot be executed|PBS: job killed: node # … requested job (die|terminate))",
            "(ORTE|PRTE) has lost communication with (a|its) remote daemon",
            "(has been marked dead because the detector|actor is dead because its node has died)",
            "Task failed due to the node dying",
            "srun: error: Nodes … are still not ready",
        ),
        explains=("job-hung", "job-preempted"),
        can_follow=True,
    ),
    Cause(
        "killed-by-signal",
        "Something outside the job told it to stop.",
        fault="environment",
        retry="no",
        remedies=(
            "SIGHUP means that its terminal closed. Use tmux or a batch job: `nohup` does not "
            "protect torchrun.",
            "For SIGTERM or a cancellation, ask the scheduler who sent it: `sacct -j ID`, or "
            "`qstat -xf ID`.",
        ),
        signs=(
            "Received (#|Signals.SIG(HUP|TERM|INT)) death signal",
            "SignalException: Process # got signal",
            "closing signal SIGHUP",
            Sign(
                "(JOB|STEP) … CANCELLED AT",
                unless="DUE TO (TASK|TIME|PREEMP|NODE|JOB)",
                not_amid="srun: Terminating (job step|StepId)",  # A task had failed.
            ),
            Sign("(failed exitcode: -15|Command terminated by signal (1|15))", Weight.BYSTANDER),
            "(TERM_OWNER|TERM_ADMIN)",
            Sign("interrupted by signal 15: SIGTERM", Weight.BYSTANDER),
        ),
        weight=Weight.SYMPTOM,
        is_aftermath=True,
        last_words="^(Terminated|Hangup)$",
    ),
    Cause(
        "job-rejected",
        "The scheduler refused the request.",
        fault="scheduler",
        retry="no",
        remedies=(
            "Fit it to the queue's limits, your account and the shape of a node. `outboard job "
            "check SCRIPT` compares them.",
        ),
        signs=(
            "(Batch job submission failed|Job submit/allocate failed|Unable to allocate resources)",
            "(Invalid generic resource|Requested node configuration is not available|Job not "
            "submitted|Can Never Run)",
            Sign(
                "qsub: (Job|Unknown|Illegal|Invalid|Unauthorized|Bad|Access|would "
                "exceed|request|submit error|No default|directive error|cannot|Resource|Error)",
                unless=r"qsub: job \S+ (ready|completed)",
            ),
            Sign(
                "(sbatch: error|Unable to run job)", Weight.SYMPTOM, not_amid="Submitted batch job"
            ),
            Sign(
                "qsub",
                Weight.SYMPTOM,
                line=r"^qsub: (?!waiting|(?i:warning)|job \S+ (ready|completed))",
            ),
            Sign("Unable to create step for job", unless="completing|completed"),
            "Unable to layout tasks on given cpus",
            "(invalid partition specified|CPU binding outside of job step allocation)",
            Sign("(salloc: error|srun: fatal|sbatch: fatal)", Weight.SYMPTOM, not_amid=_STARTED),
        ),
        is_survivable=True,
    ),
    Cause(
        "waiting-for-resources",
        "No GPU is free for the job yet.",
        fault="scheduler",
        retry="no",
        remedies=(
            "`outboard job why ID` says why it waits, and shows the queue and what is left of your "
            "allocation.",
            "Ask for fewer GPUs or less time, give back what you hold idle, or wait.",
        ),
        signs=(
            "No GPUs available for allocation",
            Sign("Insufficient nvidia.com/gpu", not_amid=_STARTED),
            Sign("step creation (temporarily|still) disabled", Weight.BYSTANDER, not_amid=_STARTED),
            "Not Running: (Insufficient amount of resource|Not enough free nodes|User has "
            "reached|Job would conflict)",
            Sign(
                "queued and waiting for resources",
                Weight.BYSTANDER,
                not_amid=_STARTED,
            ),
            "(JobState=PENDING Reason|PD 0:00 # (Resources|Priority|QOS|Assoc|ReqNodeNotAvail))",
            "(No available node types can fulfill resource request|Waiting for creating a "
            "placement group)",
            "(Placement group creation timed out|is pending and cannot currently be scheduled|"
            "Cannot "
            "provide a placement group of|resource request cannot be scheduled right now)",
            Sign(
                "Required node not available down, drained or reserved",
                Weight.BYSTANDER,
                not_amid=_STARTED,
            ),
            "(ZONE_RESOURCE_POOL_EXHAUSTED|InsufficientInstanceCapacity)",
            "Insufficient cluster resources to launch trial",
        ),
        is_survivable=True,
    ),
    Cause(
        "module-load-failed",
        "A `module` command in the job failed.",
        fault="environment",
        retry="no",
        remedies=(
            "Start the script with `#!/bin/bash -l`, or source the site's module setup first.",
            "Check the module's name, and what must be loaded before it: `module spider NAME`.",
        ),
        signs=(
            "module: (command not found|not found)",
            "command not found: module",
            "module s are unknown",
            "(Unable to locate a modulefile|Lmod has detected the following error|cannot be loaded "
            "(as requested|due to a conflict))",
            "(ml: command not found|libexec/lmod: No such file)",
        ),
        is_survivable=True,
    ),
)
