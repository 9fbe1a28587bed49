"""``ircomp generate``: text from a checkpoint, for one prompt or as a chat."""

from __future__ import annotations

import io
import random
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress

from ircomp.generation.model import Model
from ircomp.generation.sampling import Sampling
from ircomp.generation.sequence import Choose, Continuer, Tally


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _chooser(args: Namespace, model: Model) -> Choose:
    """A flag of sampling turns it on, even where the checkpoint takes the likeliest token."""
    flags = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p}
    given = {name: value for name, value in flags.items() if value is not None}
    sampling = Sampling(**model.settings["sampling"] | given)
    if not given and not model.settings["samples"]:
        sampling = sampling._replace(temperature=0)
    draws = random.Random(args.seed)
    return lambda logits, earlier: sampling.choose(logits, earlier, draws.random())


def _typed_messages() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives input() its editing keys.
    _note("Type a message. Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


def _messages(prompt: str | None, is_typed: bool) -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    if prompt is not None:
        return iter([sys.stdin.read() if prompt == "-" else prompt])
    lines = _typed_messages() if is_typed else sys.stdin
    return (line.rstrip("\r\n") for line in lines if line.strip())


def _rate(tally: Tally) -> str:
    return f" at {tally.tokens / tally.seconds:.1f} tokens/s" if tally.tokens else ""


def _speeds(continuer: Continuer) -> str:
    prompt = f"{continuer.prompt.tokens} prompt tokens{_rate(continuer.prompt)}"
    return f"{prompt}, {continuer.generated} generated{_rate(continuer.steps)}"


def run(args: Namespace) -> int:
    model = Model(args.source)
    from ircomp.generation.conversation import Conversation  # The model has checked its packages.

    if unapplied := model.settings["unapplied"]:
        _note(f"note: these settings of the checkpoint are not applied: {', '.join(unapplied)}")
    conversation, choose = Conversation(model, args.system, args.raw), _chooser(args, model)
    is_typed = args.prompt is None and sys.stdin.isatty() and sys.stdout.isatty()
    prompts: Iterable[list[int]] = map(conversation.prompt, _messages(args.prompt, is_typed))
    if args.prompt is not None:  # One that is too long is refused before the wait for the compiler.
        prompts = list(prompts)
    compiling = f"Compiling {args.source}. Later starts come from the cache."
    calibrating = {"calibration": args.calibration or None, "max_error": args.max_error}
    decoder = model.decoder(args.precision, args.threads, lambda: _note(compiling), **calibrating)
    continuer = Continuer(decoder, model.settings, conversation.stop_tokens)
    limit = args.max_tokens or model.settings["most_new_tokens"]
    for prompt in prompts:
        try:
            for piece in conversation.answer(prompt, continuer.continuation(prompt, choose, limit)):
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            if not is_typed:
                raise
            continuer.forget()  # The call may have stopped between two layers.
        finally:
            print(flush=True)
        _note(_speeds(continuer))
    return 0
