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
            "In Slurm, `--signal=USR1@120` warns the job two minutes before.",
        ),
        signs=(
            "DUE TO TIME LIMIT",
            "this job is timed-out",
            Sign("State TIMEOUT", line=r"State[=:] ?TIMEOUT"),
            "(job killed: (walltime|cput)|walltime # exceeded limit|exceeded (|hard )wallclock "
            "(limit|time))",
            "(TERM_RUNLIMIT|has exceeded its time limit|Job was active longer than specified "
            "deadline|enforced h_rt)",
        ),
        can_follow=True,
    ),
    Cause(
        "job-preempted",
        "The scheduler took the job's nodes away. The job did nothing wrong.",
        fault="scheduler",
        retry="yes",
        remedies=("Submit it again, and resume from the last checkpoint.",),
        signs=(
            "DUE TO (PREEMPTION|JOB REQUEUE|NODE FAILURE)",
            "(TERM_PREEMPT|has been preempted|Preempted by (|a )(pod|higher))",
            "(error: Node failure on|job preempted|this job is preempted)",
        ),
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
        ),
        is_survivable=True,
    ),
    Cause(
        "waiting-for-resources",
        "No GPU is free for the job yet.",
        fault="scheduler",
        retry="no",
        remedies=(
            "`outboard job why ID` says why it waits. Ask for fewer GPUs or less time, give back "
            "what you hold idle, or wait.",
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
