"""Tiny real tokenizers of the kinds that language models have."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXT = "She's paid 12345 for them,  isn't she?\n\nThe HTTPServer/2 said: naïve 🙂 the theme there 2024."
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}</s>{% endfor %}"
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "dbrx": _WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": _WORDS.replace("DIGITS", r"\p{N}"),
    "tekken": rf"{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    "unknown": r"\w+|\W",
}


def trained(kind):
    """`pieces` and `spaced pieces` are SentencePiece's kind. The others are byte-level, by llama.cpp's names."""
    is_pieces = kind.endswith("pieces")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    if is_pieces:
        steps = [normalizers.Prepend("▁")] * (kind == "spaced pieces") + [normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")] if kind in PATTERNS else []
        steps += [pre_tokenizers.Digits(individual_digits=True)] * (kind == "smollm")
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in PATTERNS)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, last])
    alphabet = [] if is_pieces else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=60 if is_pieces else 310, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([TEXT.replace("🙂", ""), "the 123 234 45 2024"], trainer)
    if kind in ("llama-bpe", "tekken") or is_pieces:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    content = json.loads(tokenizer.to_str())
    model = content["model"]
    model["ignore_merges"] = kind in ("llama-bpe", "tekken")
    if is_pieces:
        model["vocab"] |= {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
        model |= {"byte_fallback": True, "unk_token": "<unk>"}
    return Tokenizer.from_str(json.dumps(content))


def save_tokenizer(folder, kind):
    tokenizer = trained(kind)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer
