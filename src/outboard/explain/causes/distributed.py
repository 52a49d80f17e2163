"""Faults of a job with several processes."""

from outboard.explain.causes.base import Cause, Sign, Weight

_DISTRIBUTED = (
    r"c10d|nccl|gloo|tcpstore|torch.distributed|Dist\w+Error|init_process_group"
    r"|rendezvous|master.port"
)
# Python's own sockets, as HTTP clients and servers use them. c10d, Gloo and NCCL do not.
_OTHER_SOCKET = (
    r"\[(Errno|WinError) \d+\]|ConnectionResetError|urllib|requests\.|HTTP|wandb|ZMQError"
)
# A failed connection to loopback, a container bridge or a link-local address.
_LOCAL_PEER = (
    r"(Connect to |connect \[|remote=\[)(127\.0\.1\.1|172\.17\.0\.|169\.254\.|192\.168\.122\."
    r"|fe80:)"
    r"|connectFullMesh[\s\S]{0,400}refused, remote=\[127\."
)

CAUSES = (
    Cause(
        "port-in-use",
        "Another process holds the port on which the ranks meet.",
        fault="environment",
        retry="no",
        remedies=(
            "Choose another with `--master-port` or `MASTER_PORT`. On one node, `torchrun "
            "--standalone` takes a free one.",
            "`ss -ltnp` shows who listens. If it is an old job of yours, end it by its process id.",
        ),
        signs=(
            Sign(
                "(Address already in use|EADDRINUSE)",
                near=_DISTRIBUTED,
                unless=r"socket\.cpp:\d+\]|trying port|" + _OTHER_SOCKET,
            ),
            Sign(
                "[Errno #] Address already in use",
                near=r"torch.distributed|init_process_group|rendezvous|master.port",
            ),
            "(RuntimeError|DistNetworkError): (Address already in use|The server socket has failed "
            "to listen)",
            "Tried to launch distributed communication on port # but another process is utilizing "
            "it",
            "(MASTER_PORT # is in use|outboard: Something is already listening at)",
            Sign(
                "Only one usage of each socket address",
                near=_DISTRIBUTED,
                unless=r"socket\.cpp:\d+\]",
            ),
            Sign(
                "The server socket has failed to listen on any", Weight.BYSTANDER, near="Traceback"
            ),
        ),
        can_follow=True,
        is_survivable=True,
        last_words="server socket has failed to listen on any",
    ),
    Cause(
        "dist-env-missing",
        "The script expects a launcher's variables, and was started without one that sets them.",
        fault="code",
        retry="no",
        remedies=(
            "Start it with `torchrun` or `outboard launch`.",
            "Or call `outboard.init_distributed()`, which also reads the variables of MPI, PALS "
            "and Slurm.",
        ),
        signs=(
            "environment variable (RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT|LOCAL_RANK) expected, "
            "but not set",
            Sign(
                "KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE|LOCAL_WORLD_SIZE|MASTER_ADDR|MASTER_PORT"
                "|SLURM_(PROCID|LOCALID|NTASKS)|OMPI_COMM_WORLD_(RANK|SIZE|LOCAL_RANK))'",
                line=r"KeyError\W+[A-Z]",  # In lower case it is a key of the program's own.
            ),
            "Can't find the (evironment|environment) variables for local rank",
            Sign(
                "TypeError: int argument must be … not 'NoneType'",
                near=r"(environ.get|getenv)\(.(LOCAL_RANK|RANK|WORLD_SIZE).\).*[\s^~]*TypeError",
            ),
            "rendezvous: (rank|world_size|size) parameter missing",
            "(does not say how many ranks there are|Nothing says where rank 0 runs)",
        ),
    ),
    Cause(
        "local-rank-argument",
        "The launcher passed a `--local-rank` argument that the script does not accept.",
        fault="code",
        retry="no",
        remedies=(
            'Start it with `torchrun`, and read `int(os.environ["LOCAL_RANK"])`.',
            'Or accept both spellings: `parser.add_argument("--local-rank", "--local_rank", '
            "type=int)`.",
        ),
        signs=(
            "(unrecognized arguments|No such option|Unknown command line flag): "
            "(|--)local(-|_)rank",
            Sign("unrecognized arguments … local(-|_)rank", line="local.rank"),
            "not used by the HfArgumentParser … local(-|_)rank",
        ),
    ),
    Cause(
        "process-group-not-initialized",
        "A distributed call came before the process group was made.",
        fault="code",
        retry="no",
        remedies=(
            "Call `outboard.init_distributed()` or `init_process_group` first.",
            "On one GPU, use `BatchNorm` in place of `SyncBatchNorm`, and no `DistributedSampler`.",
        ),
        signs=(
            "Default process group (has not been|is not) initialized",
            "(DeepSpeed backend not set|Distributed backend is not initialized|(data|tensor "
            "model|pipeline_model) parallel group is not initialized)",
            Sign(
                "(parallel group|process group) (is not|has not been) initialized",
                line=r"^(?!.*(INFO|WARN|[Ww]arn))",
            ),
            "Horovod has not been initialized",
        ),
        is_survivable=True,
    ),
    Cause(
        "world-size-mismatch",
        "The launcher, the scheduler and the script disagree on how many ranks there are.",
        fault="code",
        retry="no",
        remedies=(
            "Make them agree: nodes × GPUs on each node. Read the size from the environment, not "
            "from a constant.",
        ),
        signs=(
            "expected world_size=# but got",
            "(Engine world size # != Runtime world size|Invalid rank #, rank should be in)",
            "(Invalid rank requested|in your SLURM bash script, but this "
            "variable is not supported)",
            "number of (tasks per node|nodes) configured in SLURM",
            "(devices|num_nodes) … does not match the number of",
            "(world size # is not divisible by|world_size # is not equal to|Mesh should not be "
            "bigger than default world size)",
            "(Loading a checkpoint for MP=# but world size is|ranks disagree on the world size|Two "
            "processes claim rank)",
            "(attention heads # must be divisible by tensor parallel size|is not equal to "
            "micro_batch_per_gpu * gradient_acc_step * world_size)",
            "(not enough slots available in the system|checkpoint being loaded used a DP world "
            "size)",
            "(Your job failed to map|All nodes which are allocated for this job are already "
            "filled)",
        ),
    ),
    Cause(
        "version-skew",
        "The nodes have different versions of torch, NCCL or the driver.",
        fault="environment",
        retry="no",
        remedies=(
            "Activate one environment on every node, from a shared disk or one container image.",
        ),
        signs=("Mismatched NCCL version detected",),
        explains=("nccl-system-error",),
    ),
    Cause(
        "rendezvous-timeout",
        "The ranks did not all meet at the start.",
        fault="network",
        retry="no",
        remedies=(
            "Check that every rank started. One that crashed early has its own log.",
            "Check that each node reaches `MASTER_ADDR:MASTER_PORT`. `outboard doctor "
            "--distributed` tests that.",
        ),
        signs=(
            Sign("client socket has timed out", unless=r"\[W|will retry|retrying"),
            "client socket has failed to connect to any network address",
            "(Timed out after # seconds waiting for clients|Timed out initializing process group)",
            Sign("RendezvousTimeoutError", unless="keep-alive heartbeat"),
            "RendezvousConnectionError: The connection to the C10d store",
            Sign("RuntimeError: Socket Timeout", line="Socket Timeout"),  # Only c10d writes it so.
            "connect timed out. Original timeout was",
            Sign("failed to connect/validate to host … timed out", unless=r"\[W|retrying"),
            Sign(
                "(RuntimeError|DistStoreError|DistNetworkError|TimeoutError): (Socket "
                "Timeout|connect timed out|Wait timeout)",
                near=_DISTRIBUTED,
            ),
            "(retrieving|retreiving) ncclUniqueId from … (Socket Timeout|wait Timeout|Timeout "
            "waiting)",
            "DistStoreError: wait timeout after",
            Sign(
                "(RuntimeError|DistNetworkError): (Connection refused|Connection timed out)",
                near="TCPStore",
            ),
            "(did not arrive in # s|all-reduce did not end in|Rank 0 was not found in # s)",
            Sign(
                "(DEADLINE_EXCEEDED|Barrier timed out)",
                amid="(coordination_service|CoordinationService|jax.distributed)",
                line="(?i)error|fail|fatal",
            ),
            Sign(
                "(The (IPv4|IPv6) network addresses of … cannot be retrieved|"
                "Name or service not known)",
                Weight.BYSTANDER,
                line=r"(Runtime|Value|Dist\w+)Error: ",
                near=_DISTRIBUTED,
            ),
            Sign("An error occurred in MPI_Init(|_thread)", Weight.BYSTANDER),
            Sign(
                "(Unable to register worker with raylet|Failed to connect to GCS within # seconds)",
                Weight.BYSTANDER,
            ),
        ),
        is_survivable=True,
        weight=Weight.SYMPTOM,
        is_aftermath=True,
        last_words="(distributed|ddp): GLOBAL_RANK|Waiting in store based barrier",
    ),
    Cause(
        "nccl-duplicate-gpu",
        "Two ranks use the same GPU.",
        fault="code",
        retry="no",
        remedies=(
            "Call `torch.cuda.set_device(local_rank)` before the first collective, as "
            "`outboard.init_distributed()` does.",
            "Start no more ranks on a node than it has GPUs.",
        ),
        signs=(
            "(Duplicate GPU detected|Multiple Ranks are using the same GPU)",
            "Ranks # and # use the same GPU",
        ),
    ),
    Cause(
        "nccl-bad-interface",
        "The ranks use a network interface that is missing, or that does not reach the other "
        "nodes.",
        fault="network",
        retry="no",
        remedies=(
            "Set `NCCL_SOCKET_IFNAME` and `GLOO_SOCKET_IFNAME` to one that exists on each node and "
            "reaches the others.",
            "`outboard doctor --distributed` finds it, and prints those lines.",
        ),
        signs=(
            "(no socket interface found|no usable listening interface found|NCCL WARN NET/Socket : "
            "no interface found)",
            "Unable to find (address|interface) for",
            Sign(
                "(connect to|connect|remote=) (127|172.17|169.254|192.168.122|fe80)",
                near=_LOCAL_PEER,
                unless=r"willRetry=1|NCCL INFO|retrying|c10d\]",
                line="(?i)fail|refused|route|error|timed",
            ),
            "is neither AF_INET",
            Sign("connectFullMesh failed", amid="Using the loopback address as fallback"),
            Sign(
                "socketStartConnect: Connect to 172 … failed", amid="NET/Socket : Using … docker0"
            ),
            "NET/IB : No IP interface found",
        ),
        explains=("nccl-connect-failed",),
        can_follow=True,
    ),
    Cause(
        "nccl-connect-failed",
        "A rank could not open a connection to another node.",
        fault="network",
        retry="no",
        remedies=(
            "Run `outboard doctor --distributed`. It tells a firewall from a wrong interface.",
            "Nodes need TCP to each other on every ephemeral port. `NCCL_DEBUG=INFO` shows the "
            "interface that NCCL chose.",
        ),
        signs=(
            Sign(
                "Connect to … (failed|returned)",
                near=r"NCCL WARN|Last error|socketStartConnect|socketPollConnect",
                unless=r"retrying|poll\(\) failed|NCCL INFO|c10d\]",
            ),
            Sign(
                "(No route to host|Software caused connection abort|Network is unreachable)",
                near="nccl|gloo",
                unless=r"retrying|willRetry=1|c10d\]|" + _OTHER_SOCKET,
            ),
            Sign("Call to connect returned Connection (refused|timed out)", unless="retrying"),
            Sign("(connectFullMesh failed|gloo/transport/tcp/pair … connect)", Weight.SYMPTOM),
            "Call to connect failed",
            Sign("WARN socketPollConnect", Weight.SYMPTOM, near=r"\A(?![\s\S]*retrying)"),
            "(was not reachable via ssh|(ORTE|PRTE) was unable to reliably start one or more "
            "daemons)",
            "ncclOsSocketPollConnect to … failed",
            "(pair of MPI processes are unable to reach each other|Open MPI failed to TCP connect)",
        ),
        can_follow=True,
        is_aftermath=True,
    ),
    Cause(
        "nccl-p2p-broken",
        "Direct copies between two GPUs do not work on this machine.",
        fault="environment",
        retry="no",
        remedies=(
            "Set `NCCL_P2P_DISABLE=1` as a stopgap.",
            "Ask the administrator to check ACS, the IOMMU and the driver. Many GeForce cards have "
            "no P2P.",
        ),
        signs=(
            "peer access is not supported between these two devices",
            "(cudaErrorPeerAccessUnsupported|peer mapping resources exhausted|NCCL WARN failed to "
            "(peer with device|open CUDA IPC handle))",
            Sign(
                "doesn't support faster communication (|broadband )via P2P", unless="disabled them"
            ),
            "Cuda failure (205|217)",
            "WARN cudaIpcGetMemHandle failed",
        ),
    ),
    Cause(
        "rdma-error",
        "The InfiniBand, RoCE or libfabric network reported an error.",
        fault="network",
        retry="node",
        remedies=(
            "Read the log of the peer that it names: status 12 also follows that peer's death.",
            "Otherwise check the port's state (`ibstat`), `NCCL_IB_GID_INDEX` and the network "
            "plugin.",
        ),
        signs=(
            "NET/IB(|P) : Got (completion from peer|completion with error|CQE with error)",
            "ibv_modify_qp failed",
            Sign(
                "NET/OFI … (error|failed|unable|RC)",
                not_amid="Using network Socket",  # The plugin gave up, and NCCL went on without it.
                near=r"WARN NET/OFI|Last error",
                unless="NCCL INFO|initializ|provider|GDR|topology|NUMA|fi_getinfo",
            ),
            "(NET/IB : … (async fatal event|Got async event : port error)|Transport retry count "
            "exceeded)",
            "NET/IB: (Fatal error. Detected # failed devices|The error is fatal|mlx5dv_create_qp "
            "failed)",
            Sign(
                "Call to ibv_(reg_mr|reg_mr_iova2|reg_dmabuf_mr|create_qp|create_cq) failed",
                Weight.SYMPTOM,
                line="Invalid argument|Bad address|not supported",
            ),
            Sign("Error: network … not found", Weight.SYMPTOM, near="NCCL WARN|Last error"),
        ),
        can_follow=True,
    ),
    Cause(
        "nccl-system-error",
        "NCCL failed, and this log does not say why.",
        fault="environment",
        retry="no",
        remedies=(
            "Run again with `NCCL_DEBUG=WARN`, and explain that log. Change no NCCL setting before "
            "you know.",
            "If its warning names shared memory, enlarge /dev/shm. `NCCL_SHM_DISABLE=1` only hides "
            "that, and slows the ranks of a node.",
            "If it names NET/OFI on a Slingshot network, such as Derecho's, set "
            "`FI_CXI_OPTIMIZED_MRS=false`, `FI_CXI_DISABLE_HOST_REGISTER=1` and "
            "`NCCL_CROSS_NIC=1`.",
        ),
        signs=(
            "(unhandled system error|ncclSystemError|unhandled cuda "
            "error|ncclUnhandledCudaError|ncclInternalError)",
            "NCCL (error|failure) … internal error",
            Sign(
                "(ncclInvalidUsage|NCCL error … invalid usage|NCCL Error #|"
                "NCCL operation … failed)",
                line=r"(?i)error|failed",
                unless="NCCL INFO|aborted|remote process",
            ),
        ),
        weight=Weight.BYSTANDER,
        is_aftermath=True,
    ),
    Cause(
        "collective-timeout",
        "A rank waited for a collective that another rank never joined.",
        fault="code",
        retry="no",
        remedies=(
            "Look for code that only some ranks run, and for ranks with different numbers of "
            "batches.",
            "Set `TORCH_NCCL_TRACE_BUFFER_SIZE=2000` to record which rank is behind, or run under "
            "`outboard watch`.",
            "Raise `timeout=` of `init_process_group` only for work that you know is slow. Nothing "
            "reads `NCCL_TIMEOUT`.",
        ),
        signs=(
            "(Watchdog caught|Caught) collective operation timeout",
            Sign("NCCL communicator was aborted", Weight.BYSTANDER),
            "(watchdog got stuck|Heartbeat monitor timed out|Received a dump signal due to a "
            "collective timeout)",
            "Timed out waiting #ms for (send|recv) operation",
            Sign("Application timeout caused pair closure", Weight.BYSTANDER),
            "(failed to pass monitoredBarrier|ran for # milliseconds before timing out)",
            "are waiting for remainder of ranks for more than",
            Sign("RPC call to (execute_model|sample_tokens) timed out", Weight.BYSTANDER),
            Sign(
                "(Termination timeout for|RayChannelTimeoutError)",
                Weight.BYSTANDER,
                line="(?i)rendezvous|threads|Error: ",
            ),
            Sign(
                "(Watchdog timeout self.watchdog_timeout|DeepEP error: timeout)", Weight.BYSTANDER
            ),
        ),
        weight=Weight.SYMPTOM,
        is_aftermath=True,
    ),
    Cause(
        "job-hung",
        "The job hung: it printed nothing more, and did not end by itself.",
        fault="unknown",
        retry="no",
        remedies=(
            "Find where it stands. `outboard watch` and `outboard launch` print each rank's place "
            "when a job goes quiet: start with the rank that the others wait for.",
            "Look for code that only some ranks run, for ranks with different numbers of batches, "
            "and for a DataLoader or a file that blocks.",
            "A longer time limit helps only if that place is slow work that prints nothing.",
        ),
        signs=(
            Sign("printed nothing for # s", last_before=("stop", "end")),
            # Only rank 0 is sure to print more once the ranks have met.
            Sign(
                "GLOBAL_RANK: 0, MEMBER: 1/#",
                unless=r"1/1\b",
                not_amid="All distributed processes registered",
                last_before=("stop",),
            ),
            Sign("Waiting in store based barrier", last_before=("stop",)),
        ),
        explains=("walltime-exceeded",),
        last_words="No available shared memory broadcast block found",
        can_follow=True,
    ),
    Cause(
        "collective-mismatch",
        "The ranks made different collective calls, or have different models.",
        fault="code",
        retry="no",
        remedies=(
            "Build the same model on every rank, and make the same calls in the same order with "
            "the same shapes.",
            '`TORCH_DISTRIBUTED_DEBUG=DETAIL` names the call. "Inconsistent 0 params" can also be '
            "a broken network.",
        ),
        signs=(
            "Detected mismatch between collectives",
            "DDP expects same model across all ranks",
            "appears not to match (sizes|strides) of the same param in process 0",
            "(op.preamble.length <= op.nbytes|Message truncated : received # bytes instead "
            "of|Forward order differs across ranks)",
            "Cannot apply desired operation due to shape mismatches",
            "(Detected a disagreement on list (length|contents) between rank0|collective mismatch "
            "error)",
        ),
    ),
    Cause(
        "peer-died",
        "Another rank ended first. This one only noticed.",
        fault="unknown",
        retry="no",
        remedies=(
            "Explain the logs of all ranks together: `outboard explain FOLDER`. Start with the "
            "peer that the line names.",
        ),
        signs=(
            Sign(
                "Connection (closed|reset) by(| remote) peer",
                near=_DISTRIBUTED,
                unless=_OTHER_SOCKET,
            ),
            Sign("(remote process exited|ncclRemoteError)", unless="It could be either"),
            Sign(
                "(failed to recv, got 0 bytes|Connection was likely closed|Socket closed)",
                near="c10d|tcpstore|gloo",
                unless=r"\[W",
            ),
            Sign(
                "Broken pipe",
                near=r"c10d::|tcpstore|gloo/|DistNetworkError|store->get",
                unless=r"\[W",
            ),
            "Horovod has been shut down",
            Sign(
                "TCPStore.cpp:#] [c10d] (recvValue|recvValueWithTimeout|recvVector|sendBytes) "
                "failed",
                near="Traceback|Error|Failed to check|ProcessGroup",
            ),
            "(another task died|Terminating process because the JAX distributed service detected "
            "fatal errors)",
            Sign("Socket unexpectedly closed", near="gloo"),
            Sign("RendezvousClosedError", line=r"^[\w.]+Error"),
        ),
        weight=Weight.BYSTANDER,
        explains=("nccl-system-error",),
        is_aftermath=True,
    ),
    Cause(
        "ddp-unused-parameters",
        "Some parameters got no gradient, and DDP waited for them.",
        fault="code",
        retry="no",
        remedies=(
            "Freeze the parameters that the loss does not use, or give DDP "
            "`find_unused_parameters=True`.",
            "`TORCH_DISTRIBUTED_DEBUG=DETAIL` names them.",
        ),
        signs=(
            "Expected to have finished reduction in the prior iteration",
            "parameters that were not used in producing",
            "(Parameter indices|Parameters) which did not receive grad for rank",
            "Your training graph has changed in this iteration",
        ),
    ),
    Cause(
        "ddp-marked-ready-twice",
        "A parameter got its gradient twice in one step under DDP.",
        fault="code",
        retry="no",
        remedies=(
            "Checkpoint with `use_reentrant=False`, and use parameters only inside `forward`.",
        ),
        signs=(
            "Expected to mark a variable ready only once",
            "has been marked as ready twice",
            "Gradient computed twice for this partition",
        ),
    ),
)
