"""Models from the Hugging Face hub."""

from pathlib import Path

import huggingface_hub as hub

from ..engine.errors import FileError

TIMEOUT_SECONDS = 10


def fetch(repository: str, filename: str) -> Path:
    """A file of a model. The network is used only if the file is not in the cache."""
    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached)
        # A download retries for a long time. This single request finds out quickly whether it can work.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename), timeout=TIMEOUT_SECONDS)
        return Path(hub.hf_hub_download(repository, filename))
    except Exception as error:  # the client also lets the errors of its HTTP library through
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise FileError(
            f"{repository} is not a local file, and its {filename} could not be fetched from the Hugging Face hub "
            f"({cause}). Check the name and the network, or give a local .safetensors or .onnx file as the model."
        ) from None
