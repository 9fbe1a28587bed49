"""What a checkpoint says about text. It is plain data, so that the cache can keep it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from ircomp.errors import Error
from ircomp.frontends.checkpoint.architecture import Architecture
from ircomp.frontends.checkpoint.families import folder_architecture, text_config
from ircomp.frontends.checkpoint.gguf_architecture import gguf_architecture
from ircomp.frontends.checkpoint.gguf_header import read_header
from ircomp.frontends.checkpoint.gguf_tokenizer import Vocabulary
from ircomp.frontends.checkpoint.location import CONFIG
from ircomp.frontends.checkpoint.settings import Settings, in_file, read_json, read_text

#: Settings of ``generation_config.json`` that would change the text, with the values that do not.
_UNAPPLIED: dict[str, Any] = {
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0,
    "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": [],
    "suppress_tokens": [], "begin_suppress_tokens": [], "sequence_bias": [], "stop_strings": [],
    "forced_bos_token_id": None, "forced_eos_token_id": None, "force_words_ids": [], "top_h": None,
    "encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "guidance_scale": 1,
    "exponential_decay_length_penalty": None, "watermarking_config": None, "dola_layers": None,
    "token_healing": False, "max_time": None,
}  # fmt: skip
_UNAPPLIED_IN_GGUF = {"xtc_probability": 0, "mirostat": 0, "penalty_last_n": -1, "sequence": ""}
#: What transformers takes, where a checkpoint samples and does not say.
_USUAL_TOP_K = 50


class TextSettings(TypedDict):
    #: As in ``tokenizer.json``, or None if there is that file.
    tokenizer: str | None
    template: str | None
    #: The template's variables, such as ``bos_token``.
    special_tokens: dict[str, str]
    stop_tokens: list[int]
    #: Whether tokens are drawn at random unless the user says otherwise.
    samples: bool
    #: The fields of ``Sampling``.
    sampling: dict[str, Any]
    most_new_tokens: int | None
    unapplied: list[str]
    context: int
    #: Lengths beyond which all positions are turned at other speeds, those in the cache too.
    turning_points: list[int]


def _optional(path: Path) -> Settings:
    return Settings(read_json(path) if path.exists() else {}, path)


def _turning_points(model: Architecture) -> list[int]:
    return sorted({layer.rotary.threshold for layer in model.layers if layer.rotary.long_speeds})


def _unapplied(settings: Settings, neutral: Mapping[str, Any]) -> list[str]:
    return [key for key, value in neutral.items() if settings.values.get(key, value) != value]


def _top_k(settings: Settings) -> int:
    """Some write -1 for keeping all tokens."""
    return max(settings.count("top_k", _USUAL_TOP_K, least=-1), 0)


def _folder_template(folder: Path, tokenizer: Settings) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return read_text(path)
    key = "chat_template"
    holder = tokenizer if key in tokenizer else _optional(folder / "chat_template.json")
    if not isinstance(holder.values.get(key), list):
        return holder.text(key, "") or None
    named = {str(entry.get("name")): entry.get("template") for entry in holder.items(key, dict)}
    return Settings(named, holder.file, f"{key}.").text("default")


def _special_tokens(*files: Settings) -> dict[str, str]:
    """A token is its text, or an object that holds that."""
    stated = {key: x for file in files for key, x in file.values.items() if key.endswith("_token")}
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in stated.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _stop_tokens(*files: Settings) -> list[int]:
    """Of the first file that has any."""
    key = "eos_token_id"
    for file in files:
        if key in file:
            is_list = isinstance(file.values[key], list)
            return file.items(key, int) if is_list else [file.count(key, least=0)]
    return []


def _of_folder(folder: Path) -> TextSettings:
    model = folder_architecture(folder)
    if not (folder / "tokenizer.json").is_file():
        raise Error("the file tokenizer.json is missing", in_file(folder))
    tokenizer = _optional(folder / "tokenizer_config.json")
    generation = _optional(folder / "generation_config.json")
    return TextSettings(
        tokenizer=None,
        template=_folder_template(folder, tokenizer),
        special_tokens=_special_tokens(_optional(folder / "special_tokens_map.json"), tokenizer),
        stop_tokens=_stop_tokens(generation, _optional(folder / CONFIG), text_config(folder)[0]),
        samples=generation.flag("do_sample"),
        sampling={
            "temperature": generation.number("temperature", 1),
            "top_k": _top_k(generation),
            "top_p": generation.number("top_p", 1),
            "min_p": generation.number("min_p", 0),
            "repetition_penalty": generation.positive("repetition_penalty", 1),
        },
        most_new_tokens=generation.count("max_new_tokens", 0, least=0) or None,
        unapplied=_unapplied(generation, _UNAPPLIED),
        context=model.context,
        turning_points=_turning_points(model),
    )


def _of_gguf(path: Path) -> TextSettings:
    header = read_header(path)
    model = gguf_architecture(path, header)
    whole = Settings(header.values, path)
    vocabulary = Vocabulary(whole)
    sampling = whole.behind("general.sampling.")
    return TextSettings(
        tokenizer=vocabulary.tokenizer(),
        template=whole.text("tokenizer.chat_template", "") or None,
        special_tokens=vocabulary.special_tokens(),
        stop_tokens=vocabulary.stop_tokens(),
        samples=any(key in sampling for key in ("temp", "top_k", "top_p", "min_p")),
        sampling={
            "temperature": sampling.number("temp", 1),
            "top_k": _top_k(sampling),
            "top_p": sampling.number("top_p", 1),
            "min_p": sampling.number("min_p", 0),
            "repetition_penalty": sampling.positive("penalty_repeat", 1),
        },
        most_new_tokens=None,
        unapplied=_unapplied(sampling, _UNAPPLIED_IN_GGUF),
        context=model.context,
        turning_points=_turning_points(model),
    )


def text_settings(path: Path) -> TextSettings:
    return _of_folder(path) if path.is_dir() else _of_gguf(path)
