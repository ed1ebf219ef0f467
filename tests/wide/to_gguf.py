"""Converts a Llama-shaped checkpoint with SmolLM's tokenizer for llama-server: `to_gguf HUB_ID FILE`."""

import json
import sys

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer


def describe_model(out, config):
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    out.add_context_length(config.max_position_embeddings)
    out.add_block_count(config.num_hidden_layers)
    out.add_embedding_length(config.hidden_size)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_rope_dimension_count(config.head_dim)
    out.add_rope_freq_base(float(config.rope_parameters["rope_theta"]))


def describe_tokenizer(out, tokenizer):
    ids = range(len(tokenizer))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    added = tokenizer.added_tokens_decoder
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    out.add_token_types([gguf.TokenType["CONTROL" if id in added else "NORMAL"] for id in ids])
    out.add_token_merges([" ".join(pair) for pair in merges])
    out.add_add_bos_token(False)
    out.add_bos_token_id(tokenizer.bos_token_id)
    out.add_eos_token_id(tokenizer.eos_token_id)
    out.add_chat_template(tokenizer.chat_template)


def convert(model, path):
    config = AutoConfig.from_pretrained(model)
    out = gguf.GGUFWriter(path, "llama")
    describe_model(out, config)
    describe_tokenizer(out, AutoTokenizer.from_pretrained(model))
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves against each other, and llama.cpp neighbouring rows.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        stored = tensor.half() if tensor.dim() > 1 else tensor.float()
        out.add_tensor(names.get_name(name, [".weight"]), stored.numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
