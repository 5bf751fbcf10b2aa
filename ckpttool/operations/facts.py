"""Applying --config and --assume: a fact fills what the files lack, and a write uses it or refuses it."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.facts import COUNT, FACTS, NAMES, UNSET, Facts, agree, check_facts, is_about_model
from ..engine.location import PathLike, locate
from ..errors import CkptError, DamagedError, UnknownFactError, UsageError, suggestion, unknown_choice

if TYPE_CHECKING:
    from ..engine.output import OutputFile

_LAYOUT_FACTS = ("vpp", "grad_accum")
"""Two checkpoints of one run may differ in these, so when given for both they apply to the one that lacks them."""
_MODEL_NUMBERS = [
    key
    for key, fact in FACTS.items()
    if fact.about == "model" and fact.type.number and key not in ("max_position_embeddings", "pad_token_id")
]
MAY_VARY = re.compile(
    r"^(architectures|auto_map|max_position_embeddings|n_ctx|vocab_size|padded_vocab_size|problem_type)$|dtype$"
    r"|tie_word_embeddings$|token_id$|drop(out)?(_prob|_rate)?$|initializer_|id2label|label2id|^task_specific_params"
)
"""Config keys that may differ between saves of one model: they change no logit, or the tensors verify them."""
_ONLY_FILLS = "--assume and --config only fill in what the files lack; `convert --set` changes a stored value."


class GivenFacts(Facts):
    """The facts passed to readers: those of --assume, and then the model's keys from --config."""

    def __init__(self, config: Mapping[str, Any], assumed: Mapping[str, Any], shared: Collection[str] = ()) -> None:
        super().__init__({**{key: value for key, value in config.items() if is_about_model(key)}, **assumed})
        self.config, self.assumed, self.shared = config, assumed, shared


class _AppliedFacts(Facts):
    """The facts of an opened checkpoint, which remember what was given and what the files said without it."""

    given: GivenFacts
    as_read: Checkpoint


def given_facts(
    config: PathLike | Mapping[str, Any] | None, assume: Mapping[str, Any] | None, shared: Collection[str] = ()
) -> GivenFacts:
    """Check --config and --assume once, to pass on as `assume`. `shared` keys were given for two checkpoints."""
    if isinstance(assume, GivenFacts):
        return assume
    stored = {} if config is None else config if isinstance(config, Mapping) else _read_config(config)
    values = {key: _config_value(key, value) for key, value in stored.items() if (key, value) not in UNSET}
    return GivenFacts(values, check_facts(assume or {}), shared)


def _read_config(config: PathLike) -> dict[str, Any]:
    path = locate(config)
    try:
        return (path / "config.json" if path.is_dir() else path).read_json()
    except DamagedError as error:
        raise UsageError(error.message, file=error.file, remedy="--config takes a model's config.json.") from error


def _config_value(key: str, value: Any) -> Any:
    """Some families give these keys a list or 0, so a config is not held to the table's ranges."""
    if key not in NAMES or not is_about_model(key):
        return value
    expected = FACTS[NAMES[key]].type
    if expected.number and isinstance(expected.convert(value), str):
        raise UsageError(f"{key} must be {expected.expected}, not {value!r}", remedy="Check --config.")
    return expected.convert(value) if expected is COUNT or isinstance(value, str) else value


def apply_facts(checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
    """Fill in what the checkpoint lacks. A fact that is unknown, or that its files contradict, is an error."""
    given = facts if isinstance(facts, GivenFacts) else given_facts(None, facts)
    # A reader may have a key of its own, for which it asked with `missing_fact`.
    reader_keys = {key for key in given.used if key not in NAMES}
    assumed = {key: value for key, value in given.assumed.items() if key not in reader_keys}
    of_model = {key: value for key, value in assumed.items() if is_about_model(key)}
    of_run = {key: value for key, value in assumed.items() if key not in of_model}
    if "optimizer" in of_run and "optimizer" in given.used:
        del of_run["optimizer"]
    applied = _AppliedFacts(checkpoint.facts, set(given.used))
    applied.given, applied.as_read = given, replace(checkpoint)
    if of_model or given.config:
        _apply_to_config(checkpoint, given.config, of_model)
    if "optimizer" in of_run:
        of_run["optimizer"] = _optimizer_kind(of_run["optimizer"], checkpoint)
    for key, value in of_run.items():
        stored = _stored_values(checkpoint, key)
        if FACTS[key].overrides or not stored or any(agree(value, known) for known in stored):
            applied[key] = value
        elif not (key in _LAYOUT_FACTS and key in given.shared):
            raise _contradiction(checkpoint, key, value, stored[0], "--assume")
    checkpoint.facts = applied
    if applied:
        _fill(checkpoint, dict(applied.items()))


def as_read(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint without what --config and --assume added."""
    return checkpoint.facts.as_read if isinstance(checkpoint.facts, _AppliedFacts) else checkpoint


def _apply_to_config(checkpoint: Checkpoint, config: Mapping[str, Any], assumed: Mapping[str, Any]) -> None:
    from ..architectures.config import with_dtype, with_facts
    from ..architectures.quantized import has_plain_weights
    from ..architectures.recognition import contradictions

    as_read = replace(checkpoint)
    # transformers writes null for a number that it derives, such as Mixtral's head_dim.
    sizes = ("head_dim", "num_key_value_heads", "n_inner")
    skipped = {key for key in sizes if config.get(key) is None and _config_entry(as_read, key) is not None}
    # A run on plain weights may have started from a model that is published quantized.
    if "quantization_config" in config and has_plain_weights(checkpoint):
        skipped.add("quantization_config")
    configured = with_facts(checkpoint.config, {key: config[key] for key in config if key not in skipped})
    # The config may be the base model's. A loader would round wider weights to its type.
    stored_types = {
        tensor.dtype.name for tensor in checkpoint.weights.values() if tensor.ndim > 1 and tensor.dtype.is_float
    }
    if config and stored_types == {"float32"} and "quantization_config" not in configured:
        own = as_read.config.get("dtype") or as_read.config.get("torch_dtype")
        configured = with_dtype(configured, own if isinstance(own, str) else "float32")
    checkpoint.config = configured
    for key in assumed:
        _require_known(key, checkpoint, assumed.get("model_type", checkpoint.config.get("model_type")))
    checkpoint.config = with_facts(checkpoint.config, assumed)
    for key, message in contradictions(checkpoint):
        if key in config or key in assumed:
            raise UsageError(message, file=checkpoint.path, remedy="Check --config and --assume.")
    for key in (*assumed, *_MODEL_NUMBERS):
        value, stored = assumed.get(key, _config_entry(checkpoint, key)), _config_entry(as_read, key)
        if stored is not None and not agree(value, stored) and not _can_override(as_read, key, value):
            raise _contradiction(checkpoint, key, value, stored, "--assume" if key in assumed else "--config")
    if config and as_read.config:
        _require_same_computation(as_read, configured)


def _require_same_computation(checkpoint: Checkpoint, merged: Mapping[str, Any]) -> None:
    from .differences.configs import differing_settings, settings_of

    stored = checkpoint.config
    # Only a complete config.json means something by an absent key. Frameworks record just some keys.
    is_whole = "architectures" in stored
    for key, old, new in differing_settings(settings_of(stored), settings_of(merged), rounded=True):
        if MAY_VARY.search(key) or key in _MODEL_NUMBERS:
            continue
        is_scaling = key.startswith("rope_") and not key.endswith("rope_theta") and (is_whole or old is not None)
        is_stored = (old is not None and new is not None) or key in stored or is_scaling
        if is_stored and (is_whole or key != "model_type"):
            raise _contradiction(checkpoint, key, new, old, "--config")


def _config_entry(checkpoint: Checkpoint, key: str) -> Any:
    from ..architectures.config import dimension

    config = checkpoint.config
    if key == "rope_scaling" and isinstance(config.get("rope_parameters"), dict) and not config.get(key):
        return {name: value for name, value in config["rope_parameters"].items() if name != "rope_theta"}
    return config[key] if key != "rope_theta" and config.get(key) is not None else dimension(config, key)


def _can_override(checkpoint: Checkpoint, key: str, value: Any) -> bool:
    if key == "vocab_size" and not _fits_tensors(checkpoint, key):
        return any(weight.shape[:1] == (value,) for weight in checkpoint.weights.values())
    return key in FACTS and FACTS[key].overrides


def _require_known(key: str, checkpoint: Checkpoint, model_type: object) -> None:
    if key in NAMES or key in checkpoint.config:
        return
    from ..architectures.catalogue import config_keys
    from ..architectures.recognition import recognise

    if model_type is None and (found := recognise(checkpoint)):
        model_type = found.family.model_type
    known = {*NAMES, "betas", *checkpoint.config, *config_keys(model_type)}
    if key not in known:
        raise UnknownFactError(
            f"--assume {key} is neither a fact that ckpttool knows nor a key of this model's config",
            remedy=f"{suggestion(key, known)} --config FILE gives any other key of a config.json.".lstrip(),
        )


def _optimizer_kind(name: str, checkpoint: Checkpoint) -> str:
    from ..checkpoint.optimizers.kinds import KINDS

    known = {*KINDS, *(optimizer.kind for optimizer in checkpoint.optimizers if optimizer.kind)}
    if name.lower() not in known:
        raise unknown_choice("optimizer", name, known)
    return name.lower()


def _stored_values(checkpoint: Checkpoint, key: str) -> list[Any]:
    """The values that the files give a fact. Groups may differ in a setting, and a rate has a peak."""

    def values() -> Iterator[Any]:
        trainer = checkpoint.trainer
        if is_about_model(key):
            yield _config_entry(checkpoint, key)
            return
        if FACTS[key].about == "optimizer":
            from ..checkpoint.optimizers.settings import stored_facts

            yield from (value for o in checkpoint.optimizers for name, value in stored_facts(o) if name == key)
        yield {
            "learning_rate": trainer.learning_rate,
            "step": trainer.step,
            "samples": trainer.samples,
            "global_batch_size": trainer.batch_size,
            "vpp": checkpoint.layout.vpp,
        }.get(key)
        yield dict(checkpoint.facts.items()).get(key)

    return [value for value in values() if value is not None]


def _contradiction(checkpoint: Checkpoint, key: str, value: Any, stored: Any, flag: str) -> UsageError:
    message = f"{flag} gives {key} as {value!r}, but the files store {stored!r}"
    return UsageError(message, file=checkpoint.path, remedy=f"{_ONLY_FILLS} Correct it, or leave it out.")


def _fill(checkpoint: Checkpoint, facts: Mapping[str, Any]) -> None:
    from ..checkpoint.optimizers.settings import fill_settings

    trainer = replace(checkpoint.trainer)
    trainer.step = facts.get("step") if trainer.step is None else trainer.step
    trainer.batch_size = trainer.batch_size or facts.get("global_batch_size")
    if trainer.samples is None and trainer.batches is not None and trainer.batch_size:
        trainer.samples = round(trainer.batches * trainer.batch_size)
    checkpoint.trainer = trainer
    # The run's own rate is stored, and so comes before a fact that agrees with its peak.
    if "learning_rate" in facts and trainer.learning_rate is not None:
        facts = {**facts, "learning_rate": trainer.learning_rate}
    checkpoint.optimizers = [fill_settings(optimizer, facts) for optimizer in checkpoint.optimizers]


def require_used(
    source: Checkpoint,
    files: Sequence[OutputFile],
    lay_out: Callable[[Checkpoint], Sequence[OutputFile]],
    target: str,
    with_state: bool,
) -> None:
    """Refuse a fact of --assume that the source does not confirm and that makes no difference to `files`.

    Unless a reader or writer looked it up, the proof is that `lay_out` fails or gives other files without it.
    """
    applied = source.facts
    if not isinstance(applied, _AppliedFacts):
        return
    given, as_read, used = applied.given, applied.as_read, set(applied.used)
    for key, value in given.assumed.items():
        stored = _stored_values(as_read, key)
        if any(agree(value, known) for known in stored) or (key, value, stored) == ("vpp", 1, []):
            continue
        # Readers look the accumulation up for the data position, which is part of the state.
        if (key in used and (with_state or key != "grad_accum")) or _fits_tensors(source, key):
            continue
        other, fewer = replace(as_read), GivenFacts(given.config, {k: v for k, v in given.assumed.items() if k != key})
        fewer.used = given.used
        try:
            apply_facts(other, fewer)
            if outline(lay_out(other)) != outline(files):
                continue
        except CkptError:
            continue
        raise UsageError(
            f"--assume {key} would change nothing: this {target} output has no use for it",
            remedy="Leave it out, or write a format or a part of the state that holds it.",
        )


def _fits_tensors(checkpoint: Checkpoint, key: str) -> bool:
    """Whether this fact was used to check, arrange or name the tensors of a known architecture."""
    from ..architectures.config import COUNTS
    from ..architectures.recognition import recognise

    return NAMES.get(key) in (*COUNTS, "tie_word_embeddings", "model_type") and recognise(checkpoint) is not None


def outline(files: Sequence[OutputFile]) -> list[Any]:
    """Headers and small files, which is where a fact ends up, and the size of everything else."""
    return [(file.path, file.size, [part for part in file.segments if isinstance(part, bytes)]) for file in files]
