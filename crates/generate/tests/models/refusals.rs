//! What would give a wrong result is an error that names its cause.

use std::fs;

use serde_json::json;

use crate::{
    F32_LIMIT, assert_within, configured, copy, fails, fixture, generate, logits, prompt, reference,
};

const ONE_TOKEN: [&str; 4] = ["--tokens", "5", "-n", "1"];

#[test]
fn settings_that_are_not_implemented_or_do_not_fit() {
    let rope = |parameters| json!({"rope_parameters": parameters});
    let cases = [
        (
            json!({"model_type": "mixtral"}),
            "`model_type` is \"mixtral\", which is not supported",
        ),
        (json!({"hidden_act": "mish"}), "`hidden_act` is \"mish\""),
        (
            json!({"quantization_config": {"quant_method": "gptq"}}),
            "`quantization_config` is set",
        ),
        (
            json!({"partial_rotary_factor": 0.5}),
            "`partial_rotary_factor` is 0.5",
        ),
        (
            json!({"use_bidirectional_attention": true}),
            "`use_bidirectional_attention` is true",
        ),
        (json!({"is_causal": false}), "`is_causal` is false"),
        (
            json!({"rope_scaling": {"type": "proportional"}}),
            "`rope_scaling.type` is \"proportional\"",
        ),
        (
            rope(json!({"rope_type": "longrope", "short_factor": [1, 2]})),
            "`short_factor` has 2 factors, but 4 pairs of a head turn",
        ),
        (
            rope(json!({"rope_type": "linear"})),
            "`rope_parameters.factor` is missing",
        ),
        (
            rope(json!({"mrope_section": [2, 2]})),
            "`rope_parameters.mrope_section` is [2,2]",
        ),
        (
            rope(json!({"rope_theta": -1})),
            "`rope_parameters.rope_theta` is -1",
        ),
        (
            json!({"layer_types": ["full_attention", "linear_attention"]}),
            "`layer_types` has \"linear_attention\"",
        ),
        (
            json!({"layer_types": ["full_attention"]}),
            "`layer_types` lists 1 layers",
        ),
        (
            json!({"num_attention_heads": 0}),
            "`num_attention_heads` is 0",
        ),
        (
            json!({"num_key_value_heads": 3}),
            "not a multiple of the 3 key heads",
        ),
        (json!({"hidden_size": "16"}), "`hidden_size` is \"16\""),
        (json!({"hidden_size": null}), "`hidden_size` is missing"),
        (
            json!({"num_hidden_layers": 1e18}),
            "`num_hidden_layers` is 1e",
        ),
        (
            json!({"num_hidden_layers": 3}),
            "there is no tensor `model.layers.2.",
        ),
        (
            json!({"num_hidden_layers": 1}),
            "tensor `model.layers.1.input_layernorm.weight` has no place",
        ),
        (
            json!({"mlp_bias": false}),
            "tensor `model.layers.0.mlp.down_proj.bias` has no place",
        ),
        (
            json!({"intermediate_size": 32}),
            "is [24], but the configuration needs [32]",
        ),
        (
            json!({"vocab_size": 41}),
            "is [40, 16], but the configuration needs [41, 16]",
        ),
    ];
    for (changes, words) in cases {
        fails(
            &mut generate(configured("models/llama2", &changes).path(), &ONE_TOKEN),
            words,
        );
    }
    let untied = configured("models/llama3", &json!({"tie_word_embeddings": false}));
    fails(
        &mut generate(untied.path(), &ONE_TOKEN),
        "there is no tensor `lm_head.weight`",
    );
    let dynamic = configured(
        "models/llama2",
        &rope(json!({"rope_type": "dynamic", "factor": 2})),
    );
    fails(
        &mut generate(dynamic.path(), &["--tokens", "5", "-n", "129"]),
        "`dynamic` rope scaling",
    );
}

#[test]
fn gguf_keys_that_are_not_implemented() {
    // Each new text is as long as the old, which keeps the file whole.
    let cases = [
        (
            "llama.vocab_size",
            "llama.swin_norm_",
            "`llama.swin_norm_` is 40, which is not supported",
        ),
        (
            "llama.attention.head_count_kv",
            "llama.attention.window_of_key",
            "`llama.attention.window_of_key` is 2",
        ),
        (
            "llama.block_count",
            "other.block_count",
            "`llama.block_count` is missing",
        ),
        (
            "\x05\0\0\0\0\0\0\0llama",
            "\x05\0\0\0\0\0\0\0mamba",
            "`general.architecture` is \"mamba\"",
        ),
        (
            "rope_freqs.weight",
            "rope_other.weight",
            "tensor `rope_other.weight` has no place",
        ),
    ];
    let (original, folder) = (
        fs::read(fixture("models/llama3/f32.gguf")).unwrap(),
        tempfile::tempdir().unwrap(),
    );
    for (old, new, words) in cases {
        let (mut bytes, path) = (original.clone(), folder.path().join("model.gguf"));
        let start = bytes
            .windows(old.len())
            .position(|window| window == old.as_bytes())
            .unwrap();
        bytes[start..][..old.len()].copy_from_slice(new.as_bytes());
        fs::write(&path, bytes).unwrap();
        fails(&mut generate(path, &ONE_TOKEN), words);
    }
}

#[test]
fn inputs_that_cannot_run() {
    let model = fixture("deployed");
    fails(
        &mut generate(&model, &["--tokens", "5,400"]),
        "token 400 is outside the model's vocabulary of 400",
    );
    fails(
        &mut generate(&model, &["--prompt", ""]),
        "the prompt has no tokens",
    );
    fails(
        generate(&model, &ONE_TOKEN).args(["--logits", "/no/such/folder/out"]),
        "/no/such/folder/out",
    );
    fails(
        generate(model.join("q4_k_m.gguf"), &ONE_TOKEN).args(["--quantize", "q4_0"]),
        "already quantised",
    );
    fails(
        generate(fixture("models/qwen2"), &ONE_TOKEN).args(["--cache", "q8_0"]),
        "cannot make a q8_0 cache",
    );
    fails(
        &mut generate(model.join("config.json"), &ONE_TOKEN),
        "give the model's folder",
    );
    fails(
        &mut generate(fixture("models"), &ONE_TOKEN),
        "config.json: No such file",
    );
    fails(
        &mut generate("models/absent.gguf", &ONE_TOKEN),
        "there is no such file or folder",
    );
}

#[test]
fn a_config_saved_by_a_windows_editor_is_read() {
    let folder = copy("models/mistral");
    let (folder, path) = (folder.path(), folder.path().join("config.json"));
    fs::write(
        &path,
        format!(
            "\u{feff}{}",
            fs::read_to_string(&path).unwrap().replace('\n', "\r\n")
        ),
    )
    .unwrap();
    assert_within(
        &logits(folder, &prompt(folder), &[]),
        &reference(folder, "logits"),
        F32_LIMIT,
        "with a BOM",
    );
}
