"""The texts of a conversion. By default they come with Python, so nothing is downloaded."""

import sysconfig
from collections.abc import Iterable
from pathlib import Path

from hysparse.conversion.settings import Conversion
from hysparse.text.documents import Document, language_reference, read_documents
from hysparse.training.data import find_files

_PACKAGES = ("", "asyncio", "email", "http", "importlib", "json", "logging", "multiprocessing", "unittest", "urllib")


def training_documents(settings: Conversion) -> list[Document]:
    if settings.data:
        return list(read_documents(find_files(settings.data), settings.encoding or None))
    library = Path(sysconfig.get_path("stdlib"))
    files = (file for package in _PACKAGES for file in sorted((library / package).glob("*.py")))
    return list(read_documents(file for file in files if file.stat().st_size))


def held_out_documents(settings: Conversion) -> list[Document]:
    if settings.held_out:
        return list(read_documents(find_files(settings.held_out), settings.encoding or None))
    return [Document(Path("Python's language reference"), text=language_reference())]


def joined_text(documents: Iterable[Document]) -> str:
    return "\n".join(each.text or "\n".join(turn["content"] for turn in each.messages) for each in documents)
