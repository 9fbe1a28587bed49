"""Time ircomp.transformers beside CTranslate2, and compare its tokens with transformers' own.

MODEL is a name on the Hugging Face hub, such as google/flan-t5-small, openai/whisper-tiny or
distilbert/distilgpt2. Times are of a whole `generate`, from tokens or features to tokens. All
engines are made to give the same number of tokens. Without --audio, a speech model hears noise.
"""

import operator
import tempfile
import time
import wave
from functools import partial

import ctranslate2
import numpy as np
import torch
import transformers

import ircomp
from common import best_times, hardware, race_parser

TEXT = (
    "Translate to German: The old bridge over the river was closed for most of the winter, so the "
    "children of the village took a small boat to school. Their parents did not like it, but "
    "nobody could think of a better way to cross the water."
)
COMPUTE_TYPES = {"f32": "float32", "int8": "int8_float32"}
SAMPLE_RATE = 16000


def samples_of(path):
    """The first channel of a file of 16-bit samples."""
    if path is None:
        return np.random.default_rng(0).normal(0, 0.1, 10 * SAMPLE_RATE).astype(np.float32)
    with wave.open(path) as file:
        frames = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        samples, step = frames[:: file.getnchannels()] / 2**15, file.getframerate() / SAMPLE_RATE
    return np.interp(np.arange(0, len(samples), step), np.arange(len(samples)), samples)


class Text:
    """A model that takes tokens."""

    def __init__(self, args, config):
        self.has_encoder = config.is_encoder_decoder
        kind = "AutoModelForSeq2SeqLM" if self.has_encoder else "AutoModelForCausalLM"
        self.model = getattr(transformers, kind).from_pretrained(args.model, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        self.inputs = dict(self.tokenizer(TEXT, return_tensors="pt"))
        self.args = args

    def peer(self, folder, **options):
        words = [self.tokenizer.convert_ids_to_tokens(self.inputs["input_ids"][0])]
        count, beams = self.args.tokens, self.args.beams
        if self.has_encoder:
            translator = ctranslate2.Translator(folder, **options)
            lengths = {"min_decoding_length": count, "max_decoding_length": count}
            return lambda: self.tokenizer.convert_tokens_to_ids(
                translator.translate_batch(words, beam_size=beams, **lengths)[0].hypotheses[0]
            )
        generator = ctranslate2.Generator(folder, **options)
        lengths = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        generate = partial(generator.generate_batch, words, beam_size=beams, **lengths)
        return lambda: generate()[0].sequences_ids[0]


class Speech:
    """Whisper, transcribing English."""

    def __init__(self, args, config):
        kind = transformers.AutoModelForSpeechSeq2Seq
        self.model = kind.from_pretrained(args.model, dtype=torch.float32)
        processor = transformers.AutoProcessor.from_pretrained(args.model)
        heard = processor(samples_of(args.audio), sampling_rate=SAMPLE_RATE, return_tensors="pt")
        self.inputs = {"input_features": heard.input_features, "language": "en"}
        self.tokenizer, self.args = processor.tokenizer, args

    def peer(self, folder, **options):
        whisper = ctranslate2.models.Whisper(folder, **options)
        features = ctranslate2.StorageView.from_array(self.inputs["input_features"].numpy())
        prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
        settings = {
            "beam_size": self.args.beams,
            "suppress_tokens": [-1, self.tokenizer.eos_token_id],
            "max_length": 2 * self.args.tokens,  # It leaves half of that to the prompt.
        }
        return lambda: whisper.generate(features, [prompt], **settings)[0].sequences_ids[0]


def main():
    parser = race_parser(__doc__, rounds=5)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--precision", nargs="+", default=["f32"], choices=COMPUTE_TYPES)
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--audio", help="a WAV file")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(args.threads)
    config = transformers.AutoConfig.from_pretrained(args.model)
    task = (Speech if config.model_type == "whisper" else Text)(args, config)
    lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}

    def generating(model):
        settings = {"num_beams": args.beams, "do_sample": False, **lengths}
        return lambda: model.generate(**task.inputs, **settings)[0, -args.tokens :].tolist()

    print(hardware())
    start = time.perf_counter()
    expected = generating(task.model)()
    print(f"transformers: {time.perf_counter() - start:.3f} s: {task.tokenizer.decode(expected)!r}")
    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(args.model).convert(folder, force=True)
        for precision in args.precision:
            start = time.perf_counter()
            ours = generating(ircomp.transformers.compile(task.model, precision, args.threads))
            ours()
            compiling = time.perf_counter() - start
            options = {"compute_type": COMPUTE_TYPES[precision], "intra_threads": args.threads}
            calls = {"ircomp": ours, "CTranslate2": task.peer(folder, **options)}
            times = best_times(calls, args.rounds, seconds=0)
            for name, call in calls.items():
                tokens = call()
                same = [*map(operator.eq, tokens, expected), False].index(False)
                print(
                    f"{precision} {name}: {times[name]:.3f} s for {len(tokens)} tokens, "
                    f"of which the first {same} are transformers' own"
                )
                is_right &= tokens == expected or (precision, name) != ("f32", "ircomp")
            ratio = times["CTranslate2"] / times["ircomp"]
            print(f"{precision}: {ratio:.2f} times CTranslate2; compiled in {compiling:.0f} s")
    return 0 if is_right else 1
