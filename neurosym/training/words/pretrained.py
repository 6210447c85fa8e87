"""A Hugging Face encoder that gives exactly one vector for each word."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

if TYPE_CHECKING:
    from tokenizers import Tokenizer

LAYERS = 4  # The last layer alone is fitted to the model's own task, and tags much worse when frozen.
_NO_WORD = -1  # the owner of special pieces and of padding
_USUAL_LIMIT = 512  # for a model that states none
_RESERVED_POSITIONS = 2  # RoBERTa and its kin number their positions from 2.
_WINDOWS_AT_ONCE = 64
#: Settings through which a model's configuration can name code to fetch or import.
_NAMING_CODE = ("implementation", "auto_map", "quantization_config", "use_kernels")


class Pieces(NamedTuple):
    """How a model wants its input."""

    limit: int  # pieces in one pass, with the special ones
    before: list[int]
    after: list[int]
    unknown: int
    padding: int


class _Window(NamedTuple):
    pieces: Tensor
    owners: Tensor  # for each piece, the number of its word in the whole batch


class PretrainedEncoder(nn.Module):
    """A word's vector is the mean over its pieces of the last `layers` layers, side by side.

    A long sentence is read in windows that overlap by half.
    """

    def __init__(self, model: Any, tokenizer: "Tokenizer", pieces: Pieces, layers: int) -> None:
        super().__init__()
        if model.main_input_name != "input_ids":
            raise ValueError(f"a model of type {model.config.model_type} does not read text")
        self.settings, self.tokenizer, self.pieces = model.config.to_dict(), tokenizer, pieces
        self.model = model.get_encoder() if model.config.is_encoder_decoder else model
        self.layers = layers
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # A word that looks like [SEP] is still a word.
        if getattr(model, "pooler", None) is not None:
            model.pooler.requires_grad_(False)  # Data-parallel training refuses weights that go unused.
        with torch.no_grad():
            self.width = self._read(list(self._windows(["a"], first_word=0)))[0].shape[1]

    @classmethod
    def named(cls, name: str, layers: int = LAYERS) -> "PretrainedEncoder":
        """From the hub or a folder. Code that comes with a model is never run."""
        with _transformers() as transformers:
            try:
                # On a GPU, it would otherwise download kernels from the hub, and run them.
                model = transformers.AutoModel.from_pretrained(
                    name, trust_remote_code=False, use_kernels=False, dtype=torch.float32
                )
                tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            except Exception as error:  # The hub, the weights and the tokenizers each have their own types.
                raise ValueError(f"the encoder {name} did not load: {error}") from None
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"the encoder {name} has no tokenizer for the `tokenizers` library")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # This is what missing files give.
            raise ValueError(f"the encoder {name} has no vocabulary; save its tokenizer beside it")
        return cls(model, tokenizer.backend_tokenizer, _pieces_for(model.config, tokenizer), layers)

    def to_json(self) -> dict[str, Any]:
        """All but the weights."""
        return {"settings": self.settings, "tokenizer": self.tokenizer.to_str(), "pieces": self.pieces}

    @classmethod
    def from_json(cls, stored: dict[str, Any], layers: int = LAYERS) -> "PretrainedEncoder":
        """With random weights. Only the architectures that `transformers` itself holds can be built."""
        with _transformers() as transformers:
            from tokenizers import Tokenizer

            settings = json.loads(json.dumps(stored["settings"]), object_hook=_without_code)
            config = transformers.AutoConfig.for_model(**settings)
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
        return cls(model, Tokenizer.from_str(stored["tokenizer"]), Pieces(*stored["pieces"]), layers)

    def forward(self, sentences: Sequence[Sequence[str]]) -> list[Tensor]:
        """`(words, width)` for each sentence."""
        windows, count = list[_Window](), 0
        for words in sentences:
            windows += self._windows(words, first_word=count)
            count += len(words)
        starts = range(0, len(windows), _WINDOWS_AT_ONCE)
        parts = [self._read(windows[start : start + _WINDOWS_AT_ONCE]) for start in starts]
        vectors, owners = (torch.cat(each) for each in zip(*parts, strict=True))
        sums = vectors.new_zeros(count, self.width).index_add(0, owners, vectors)
        means = sums / owners.bincount().unsqueeze(1)
        return list(means.split([len(words) for words in sentences]))

    def _windows(self, words: Sequence[str], first_word: int) -> Iterator[_Window]:
        pieces, owners = [], []
        for owner, word in enumerate(words, first_word):
            # To byte-level tokenizers, the space marks the start of a word.
            own = self.tokenizer.encode(f" {word}", add_special_tokens=False).ids or [self.pieces.unknown]
            pieces += own
            owners += [owner] * len(own)
        before, after = self.pieces.before, self.pieces.after
        room = self.pieces.limit - len(before) - len(after)
        last_start = max(len(pieces) - room, 0)
        for start in [*range(0, last_start, max(room // 2, 1)), last_start]:
            seen = slice(start, start + room)
            yield _Window(
                torch.tensor(before + pieces[seen] + after),
                torch.tensor([_NO_WORD] * len(before) + owners[seen] + [_NO_WORD] * len(after)),
            )

    def _read(self, windows: list[_Window]) -> tuple[Tensor, Tensor]:
        """The vector and the owner of each piece of a word."""

        def padded(rows: list[Tensor], filler: int) -> Tensor:
            return pad_sequence(rows, batch_first=True, padding_value=filler).to(self.model.device)

        pieces = padded([window.pieces for window in windows], self.pieces.padding)
        mask = padded([torch.ones_like(window.pieces) for window in windows], 0)
        owners = padded([window.owners for window in windows], _NO_WORD)
        in_word = owners != _NO_WORD
        return self.piece_vectors(pieces, mask)[in_word], owners[in_word]

    def piece_vectors(self, pieces: Tensor, mask: Tensor) -> Tensor:
        """`(windows, pieces, width)`."""
        states = self.model(input_ids=pieces, attention_mask=mask, output_hidden_states=True).hidden_states
        return torch.cat(states[-self.layers :], dim=-1).float()


@contextmanager
def _transformers() -> Iterator[Any]:
    """The library, without its progress bars."""
    try:
        import transformers
    except ImportError:
        raise ValueError("a pretrained encoder needs transformers: pip install 'transformers>=5'") from None
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not any(sign in key for sign in _NAMING_CODE)}


def _pieces_for(config: Any, tokenizer: Any) -> Pieces:
    positions = getattr(config, "max_position_embeddings", 0)
    model_limit = positions - _RESERVED_POSITIONS if positions > 0 else _USUAL_LIMIT
    probe = tokenizer("a", return_special_tokens_mask=True)
    ordinary = [place for place, is_special in enumerate(probe["special_tokens_mask"]) if not is_special]
    padding = tokenizer.pad_token_id or 0
    return Pieces(
        limit=min(model_limit, tokenizer.model_max_length),
        before=probe["input_ids"][: ordinary[0]],
        after=probe["input_ids"][ordinary[-1] + 1 :],
        unknown=padding if tokenizer.unk_token_id is None else tokenizer.unk_token_id,
        padding=padding,
    )
