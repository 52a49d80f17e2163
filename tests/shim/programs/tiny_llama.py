"""Write a Llama of four layers, with random weights, for llama.cpp. Its tokens are letters."""

import sys

import gguf
import numpy

LAYERS, WIDTH, HIDDEN, HEADS = 4, 256, 512, 4
tokens = ["<unk>", "<s>", "</s>", "<0x0A>", *map(chr, range(33, 127)), "▁", "é"]
random, file = numpy.random.default_rng(0), gguf.GGUFWriter(sys.argv[1], "llama")
file.add_context_length(512)
file.add_embedding_length(WIDTH)
file.add_block_count(LAYERS)
file.add_feed_forward_length(HIDDEN)
file.add_head_count(HEADS)
file.add_layer_norm_rms_eps(1e-5)
file.add_tokenizer_model("llama")
file.add_token_list(tokens)
file.add_token_types([2, 3, 3, 6, *[1] * 96])


def add(name, *shape, is_quantized=False):
    values = random.normal(0, 0.1, shape).astype("f") if shape[1:] else numpy.ones(shape, "f")
    kind = gguf.GGMLQuantizationType["Q8_0" if is_quantized else "F16" if shape[1:] else "F32"]
    file.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)


add("token_embd", len(tokens), WIDTH)
add("output_norm", WIDTH)
add("output", len(tokens), WIDTH)
for layer in range(LAYERS):
    for name in ("attn_norm", "ffn_norm"):
        add(f"blk.{layer}.{name}", WIDTH)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
        add(f"blk.{layer}.{name}", WIDTH, WIDTH)
    for name in ("ffn_gate", "ffn_up"):
        add(f"blk.{layer}.{name}", HIDDEN, WIDTH, is_quantized=True)
    add(f"blk.{layer}.ffn_down", WIDTH, HIDDEN, is_quantized=True)
file.write_header_to_file()
file.write_kv_data_to_file()
file.write_tensors_to_file()
