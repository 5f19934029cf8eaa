"""The folders that Hugging Face datasets writes: `save_to_disk`'s, and `load_dataset`'s cache."""

from __future__ import annotations

import contextlib
import json

from ragbag.errors import CorruptFileError
from ragbag.storage.files import not_found
from ragbag.storage.find.descriptions import content, understanding
from ragbag.storage.find.numbering import NUMBERED, natural
from ragbag.storage.find.splits import Label, Labels, word_in
from ragbag.storage.location import Listing, Location

STATE, INFO, DICT = "state.json", "dataset_info.json", "dataset_dict.json"


def saved_files(location: Location, listing: Listing) -> dict[str, Labels]:
    """The names of the dataset's files, in order, with their splits. Empty for other folders."""
    if INFO not in listing.files:
        return {}
    if STATE not in listing.files:
        with contextlib.suppress(CorruptFileError):  # other programs use that name too
            return _cached_files(listing)
        return {}
    state = listing.files[STATE]
    with understanding(state, "Save the dataset again, or name its files with a glob."):
        names = [str(entry["filename"]) for entry in json.loads(content(state))["_data_files"]]
    for name in names:
        if name not in listing.files:
            raise not_found((location / name).name)
    return dict.fromkeys(names, ())


def _cached_files(listing: Listing) -> dict[str, Labels]:
    """They are called DATASET-SPLIT.arrow, or DATASET-SPLIT-00000-of-00002.arrow."""
    with understanding(listing.files[INFO], ""):
        info = json.loads(content(listing.files[INFO]))
        stems = {f"{info['dataset_name']}-{split}": split for split in info["splits"]}
    found: dict[str, Labels] = {}
    for name in sorted(listing.files, key=natural):
        match = NUMBERED.fullmatch(name)
        split = stems.get(match["stem"] if match else name.removesuffix(".arrow"))
        if split and name.endswith(".arrow"):
            found[name] = (Label(split, word_in(split)),)
    return found
