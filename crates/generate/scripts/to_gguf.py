"""Convert a Hugging Face folder to GGUF files, quantised by llama.cpp.

    to_gguf.py FOLDER OUT_DIR bf16 q8_0 q4_0 q4_k_m

This makes the files that the tests and benchmarks give to both llama.cpp and `generate`. It follows
llama.cpp's conventions for the families that `generate` runs, and needs numpy, gguf and
llama-cpp-python. For other models, use llama.cpp's own converter.
"""

import argparse
import ctypes
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

Json = dict[str, Any]
Floats: TypeAlias = NDArray[np.float32]

FLOATS = ("f32", "f16", "bf16")
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
}


def read_tensors(folder: Path) -> Iterator[tuple[str, Floats]]:
    """Every tensor as f32. The safetensors package cannot give bf16 to numpy."""
    for path in sorted(folder.glob("*.safetensors")):
        data = np.memmap(path, np.uint8, "r")
        start = 8 + int(data[:8].view(np.uint64)[0])
        header = json.loads(bytes(data[8:start]))
        header.pop("__metadata__", None)
        for name, info in header.items():
            first, last = info["data_offsets"]
            values = gguf.dequantize(
                data[start + first : start + last],
                gguf.GGMLQuantizationType[info["dtype"]],
            )
            yield name, values.reshape(info["shape"])


def head_dim(config: Json) -> int:
    return int(
        config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    )


def rope_parameters(config: Json) -> tuple[Json, float | None]:
    """The rope of the layers that see all keys, and the base of the others."""
    rope: Json = config.get("rope_parameters") or config.get("rope_scaling") or {}
    local = rope.get("sliding_attention", {}).get(
        "rope_theta", config.get("rope_local_base_freq")
    )
    defaults = {
        "rope_theta": config.get("rope_theta", 1e4),
        "rope_type": rope.get("type", "default"),
    }
    return {**defaults, **rope.get("full_attention", rope)}, local


def write_rope(writer: gguf.GGUFWriter, config: Json) -> None:
    rope, local = rope_parameters(config)
    part = (config | rope).get("partial_rotary_factor", 1)
    dim, kind = int(head_dim(config) * part), rope["rope_type"]
    writer.add_rope_dimension_count(dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if local:
        writer.add_rope_freq_base_swa(local)
    if kind == "llama3":
        # Stored as a divisor for each frequency.
        turns = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
        )
        kept = np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1]
        )
        writer.add_tensor(
            "rope_freqs.weight",
            (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32),
        )
    elif kind == "longrope":
        original = config["original_max_position_embeddings"]
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(
            np.sqrt(1 + np.log(stretch) / np.log(original))
        )
        for length in "short", "long":
            writer.add_tensor(
                f"rope_factors_{length}.weight",
                np.array(rope[f"{length}_factor"], np.float32),
            )
    elif kind != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(
                rope["original_max_position_embeddings"]
            )


def write_config(writer: gguf.GGUFWriter, config: Json) -> None:
    if config["model_type"] == "phi3":
        # llama.cpp knows Phi-3's tokenizer by the model's name.
        writer.add_name("Phi3")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(
        config.get("num_key_value_heads") or config["num_attention_heads"]
    )
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        writer.add_sliding_window(config["sliding_window"])
        if kinds := config.get("layer_types"):
            writer.add_sliding_window_pattern(
                [kind == "sliding_attention" for kind in kinds]
            )
    if cap := config.get("attn_logit_softcapping"):
        writer.add_attn_logit_softcapping(cap)
    if cap := config.get("final_logit_softcapping"):
        writer.add_final_logit_softcapping(cap)
    write_rope(writer, config)


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        return
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    model, splitter = tokenizer["model"], json.dumps(tokenizer["pre_tokenizer"])
    tokens = [
        (f"[PAD{index}]", gguf.TokenType.UNUSED)
        for index in range(config["vocab_size"])
    ]
    pieces = model.get("byte_fallback", False)
    for text, index in model["vocab"].items():
        is_byte = pieces and len(text) == len("<0x00>") and text.startswith("<0x")
        tokens[index] = text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = (
            added["content"],
            gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED,
        )
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    if pieces:
        # SentencePiece numbers its pieces from the best score down.
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(index) for index in range(len(tokens))])
        writer.add_add_space_prefix(not config["model_type"].startswith("gemma"))
    else:
        signs = {
            "Digits": "smollm",
            "'d)?": "gpt-4o",
            "{1,3}": "llama-bpe",
            "\\\\p{Lu}": "tekken",
            "Split": "qwen2",
            "": "gpt-2",
        }
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(
            next(name for sign, name in signs.items() if sign in splitter)
        )
    gguf.SpecialVocab(folder, load_merges=not pieces).add_to_gguf(writer, quiet=True)


def convert(folder: Path, out: Path, dtype: str, tensors_per_shard: int = 0) -> None:
    """Write the model with its matrices in the float type `dtype`."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(
        out, gguf.MODEL_ARCH_NAMES[architecture], split_max_tensors=tensors_per_shard
    )
    write_config(writer, config)
    write_tokenizer(writer, folder, config)
    writer.add_file_type(
        gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"]
    )
    for name, stored in read_tensors(folder):
        values = stored
        if architecture == gguf.MODEL_ARCH.LLAMA and (
            ".q_proj." in name or ".k_proj." in name
        ):
            # llama.cpp turns neighbours where transformers turns halves.
            values = (
                stored.reshape(-1, 2, head_dim(config) // 2, *stored.shape[1:])
                .swapaxes(1, 2)
                .reshape(stored.shape)
            )
        if config["model_type"].startswith("gemma") and name.endswith("norm.weight"):
            values = stored + 1
        kind = gguf.GGMLQuantizationType[dtype.upper() if values.ndim == 2 else "F32"]
        writer.add_tensor(
            str(names.get_name(name, (".weight", ".bias"))),
            gguf.quantize(values, kind),
            raw_dtype=kind,
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, out: Path, mix: str) -> None:
    """Run llama.cpp's quantiser, with one of its mixes of formats such as `q4_k_m`."""
    import llama_cpp

    llama_cpp._logger.set_verbose(False)
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = gguf.LlamaFileType[f"MOSTLY_{mix.upper()}"]
    if llama_cpp.llama_model_quantize(
        bytes(source), bytes(out), ctypes.pointer(options)
    ):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {mix}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument(
        "formats",
        nargs="+",
        help="f32, f16, bf16, or a mix of llama.cpp's; files that exist are kept",
    )
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)

    def make(name: str) -> Path:
        out: Path = args.out_dir / f"{name}.gguf"
        if not out.exists():
            partial = out.with_suffix(".partial")
            if name in FLOATS:
                convert(args.folder, partial, name)
            else:
                quantize(make("bf16"), partial, name)
            partial.rename(out)
        return out

    for name in args.formats:
        print(make(name))


if __name__ == "__main__":
    main()
