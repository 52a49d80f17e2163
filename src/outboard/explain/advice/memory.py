"""Advice for programs that run out of memory."""

from outboard.explain.causes.base import Advice

_VLLM = "(vllm/(v1|worker|engine|model_executor|executor|entrypoints)|gpu_memory_utilization)"
_SGLANG = "(sglang/srt|mem-fraction-static)"
_OLLAMA = "(llama runner|source=(server|sched|runner).go|model requires more system memory)"
_GGML = "(ggml|llama_(model|init|kv|context|new)|unable to allocate CUDA# buffer)"
_JAX = "(jaxlib|XlaRuntimeError|JaxRuntimeError|jax/_src|RESOURCE_EXHAUSTED: Out of memory while)"
_TENSORFLOW = (
    "(ResourceExhaustedError|OOM when allocating tensor|Dst tensor is not initialized|GPU_#_bfc|"
    "tensorflow.python.framework.errors)"
)
_TRAINING = "(.backward|training_step|trainer.py|optimizer.step|torch/optim)"

ADVICE = (
    Advice(
        "cuda-oom",
        "If vLLM says what length fits",
        "(estimated maximum model length is|that can be stored in KV cache) #",
        ("Start it with `--max-model-len {number}` or less (`max_model_len`): that much fits.",),
    ),
    Advice(
        "cuda-oom",
        "If vLLM has too little room for its cache",
        "(No available memory for the cache blocks|Try increasing `gpu_memory_utilization`)",
        (
            "Raise `gpu_memory_utilization` towards 0.95, and shorten the context with "
            "`max_model_len`.",
            "Lower `max_num_seqs`, and try `enforce_eager` and `kv_cache_dtype=fp8`.",
            "If the weights alone fill the GPU, use a quantized model, or more GPUs with "
            "`tensor_parallel_size`.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "If vLLM cannot load the weights",
        "(vllm/model_executor/model_loader|Failed to load model - not enough GPU memory)",
        (
            "The weights do not fit. Spread them over more GPUs with `tensor_parallel_size`, or "
            "use a quantized model. `cpu_offload_gb` keeps a part in RAM.",
            "`gpu_memory_utilization` and `max_model_len` help only once they have loaded.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under vLLM",
        _VLLM,
        (
            "Lower `gpu_memory_utilization`, say to 0.8: the cache leaves too little for the rest.",
            "Lower `max_model_len` and `max_num_seqs`, and try `enforce_eager`.",
            "Use a quantized model, or more GPUs with `tensor_parallel_size`.",
        ),
        not_amid=_TRAINING,
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under SGLang",
        _SGLANG,
        (
            "Lower `--mem-fraction-static` if it failed while serving, and raise it if it had no "
            "room for its cache at the start.",
            "Lower `--chunked-prefill-size` and `--context-length`, or use more GPUs with `--tp`.",
        ),
        not_amid=_TRAINING,
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under Ollama",
        _OLLAMA,
        (
            "Shorten the context with `num_ctx`, or put fewer layers on the GPU with `num_gpu`.",
            "Set `OLLAMA_NUM_PARALLEL=1`, and keep memory spare with `OLLAMA_GPU_OVERHEAD`.",
            "Use a smaller quantization of the model.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under llama.cpp",
        _GGML,
        (
            "Put fewer layers on the GPU with `-ngl` (`n_gpu_layers`), or shorten the context with "
            "`-c` (`n_ctx`).",
            "Lower `-ub`, or use a smaller quantization of the model.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under JAX",
        _JAX,
        (
            "Use a smaller batch or input. If it nearly fits, set "
            "`XLA_PYTHON_CLIENT_MEM_FRACTION=0.95`: JAX takes only 75% of the GPU.",
            "If it failed at the start, or shares the GPU with another process or framework, set "
            "`XLA_PYTHON_CLIENT_PREALLOCATE=false`.",
            "Recompute activations with `jax.checkpoint`, and give `jax.jit` `donate_argnums`.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under TensorFlow",
        _TENSORFLOW,
        (
            "Use a smaller `batch_size`, and feed large arrays through `tf.data`, not whole.",
            "Set `TF_FORCE_GPU_ALLOW_GROWTH=true` (`set_memory_growth`) in every process on this "
            "GPU: TensorFlow otherwise takes all of it.",
            "Train with the `mixed_float16` policy, and call `keras.backend.clear_session()` "
            "between models.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "Under DeepSpeed",
        "deepspeed/runtime",
        (
            "Use a smaller batch, `train_micro_batch_size_per_gpu`, and raise "
            "`gradient_accumulation_steps` to keep its effect.",
            "Raise ZeRO's `stage` to 2 or 3, and set `offload_optimizer` and then `offload_param` "
            "to the CPU.",
            "Use activation checkpointing, and lower `reduce_bucket_size`.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "While loading a pretrained model",
        "(in from_pretrained|modules are dispatched on the CPU|"
        "offload the whole model to the disk)",
        (
            "The weights do not fit. Load them in bf16 or in 4 bits, or use a smaller model.",
            'Spread them over several GPUs, and RAM, with `device_map="auto"`.',
            "`outboard gpus` shows whether others hold the memory.",
        ),
        is_whole=True,
    ),
    Advice(
        "cuda-oom",
        "While generating text or images",
        "(transformers/generation/utils.py|diffusers/pipelines|comfy/(sample|sd|model_management))",
        (
            "Generate less at once: a smaller batch, a shorter prompt or output, or a smaller "
            "image.",
            "Load the model in bf16 or quantized, or keep a part in RAM: "
            "`enable_model_cpu_offload()` in diffusers, `--lowvram` in ComfyUI.",
        ),
        not_amid=_TRAINING,
        is_whole=True,
    ),
    Advice(
        "gpu-held-by-others",
        "Under vLLM",
        "less than desired GPU memory utilization",
        (
            "Free the GPU, or lower `gpu_memory_utilization` to the share that is free: it is a "
            "share of the whole GPU. `outboard gpus` shows who holds the rest.",
        ),
    ),
    Advice(
        "host-oom-kill",
        "If Ray only says that a worker died",
        "(A worker died or was killed|Worker unexpectedly exits|(actor|worker) died unexpectedly)",
        (
            "Look for `Out of memory` in that node's `dmesg`, and explain the worker's own log, "
            "under /tmp/ray/session_latest/logs.",
            "Run fewer workers on a node, by giving each more `num_cpus`.",
        ),
        not_amid="(oom-kill|oom_kill|running low on memory|memory pressure)",
        summary="A Ray worker was killed or crashed. Most often its node ran out of RAM.",
    ),
    Advice(
        "host-oom-kill",
        "Under Ray",
        "(node running low on memory|killed due to memory pressure)",
        ("Run fewer tasks on a node, by giving each more `num_cpus`, or use nodes with more RAM.",),
    ),
    Advice(
        "host-oom-kill",
        "Under llama.cpp or Ollama",
        "(llama runner|model requires more system memory|allocate (CPU|CUDA_Host) buffer|"
        "ggml_backend_cpu)",
        (
            "Use a smaller model or quantization, or shorten the context: `num_ctx`, or `-c`.",
            "Give it more RAM. Docker Desktop and WSL have limits of their own.",
        ),
        is_whole=True,
    ),
)
