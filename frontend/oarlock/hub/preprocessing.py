"""Turns text and images into a model's inputs, with the files that its artifact carries."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oarlock.files.assets import CONFIG, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG, Assets
from oarlock.refusals.causes import first_line
from oarlock.refusals.extras import require_torch_extra
from oarlock_runtime import Error


class Tokenizer:
    """Uses the `tokenizers` package alone, which loads far sooner than transformers."""

    def __init__(self, assets: Assets, option: str = "--text") -> None:
        """`option` is the one that gives the text."""
        self._option = option
        if TOKENIZER not in assets.files:
            remedy = "use --inputs" if option == "--text" else "give model.generate the token ids"
            raise Error(f"the artifact has no tokenizer, so it takes no {option}; {remedy}")
        require_torch_extra(option, "tokenizers")
        import tokenizers

        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(assets.files[TOKENIZER])
        except ValueError as error:
            raise Error(f"cannot read the artifact's tokenizer: {first_line(error)}") from None
        settings = assets.settings(TOKENIZER_CONFIG)
        self.mask_token: str | None = settings.get("mask_token")
        self.mask_id = self._id_of(self.mask_token)
        # The model refuses a text that is too long; cutting it short would be silent.
        self._tokenizer.no_truncation()
        self._tokenizer.enable_padding(pad_id=self._id_of(settings.get("pad_token")) or 0)

    def encode(self, texts: Sequence[str]) -> dict[str, NDArray[np.int64]]:
        """A batch, padded on the right."""
        encodings = self._encode(texts, add_special_tokens=True)
        fields = {
            "input_ids": "ids",
            "attention_mask": "attention_mask",
            "token_type_ids": "type_ids",
        }
        return {
            name: np.array([getattr(encoding, field) for encoding in encodings], np.int64)
            for name, field in fields.items()
        }

    def encode_one(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self._encode([text], add_special_tokens)[0].ids)

    def encode_windows(self, text: str, length: int) -> list[list[int]]:
        """A long text in pieces of at most `length` tokens, each with its own special tokens."""
        (whole,) = self._encode([text], add_special_tokens=False)
        whole.truncate(max(length - self._tokenizer.num_special_tokens_to_add(False), 1))
        marked = self._tokenizer.post_process(whole)
        return [
            [token for token, present in zip(part.ids, part.attention_mask, strict=True) if present]
            for part in (marked, *marked.overflowing)
        ]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def _encode(self, texts: Sequence[str], add_special_tokens: bool) -> list[Any]:
        try:
            encodings = self._tokenizer.encode_batch(
                list(texts), add_special_tokens=add_special_tokens
            )
        except (TypeError, UnicodeError):
            raise Error(f"{self._option} is not valid UTF-8") from None
        if not all(any(encoding.attention_mask) for encoding in encodings):
            raise Error(f"{self._option} is empty: it gives no tokens")
        return list(encodings)

    def _id_of(self, token: object) -> int | None:
        return self._tokenizer.token_to_id(token) if isinstance(token, str) else None


def process_images(paths: Sequence[Path], assets: Assets) -> dict[str, NDArray[Any]]:
    if PROCESSOR not in assets.files or CONFIG not in assets.files:
        raise Error("the artifact has no image processor, so it takes no --image; use --inputs")
    require_torch_extra("--image", "PIL", "transformers")
    images = [_read_image(path) for path in paths]

    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    from oarlock.hub.quiet import quietly

    with assets.extracted() as folder, quietly():
        try:
            # The other backend needs torchvision.
            processor = AutoImageProcessor.from_pretrained(
                folder, backend="pil", trust_remote_code=False
            )
            pixels = processor(images=images, return_tensors="np")["pixel_values"]
        except Exception as error:  # A processor's settings can raise anything.
            cause = first_line(error).replace(str(folder), "the artifact")
            raise Error(f"the artifact's image processor failed: {cause}") from error
    return {"pixel_values": np.asarray(pixels, np.float32)}


def _read_image(path: Path) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(f"cannot read the image {path}: {cause}") from None
