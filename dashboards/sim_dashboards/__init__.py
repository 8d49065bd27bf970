"""Pages for result folders. Each is one HTML file that works offline, built from the folder alone."""

from collections.abc import Iterator, Sequence
from pathlib import Path

__all__ = ["FolderError", "build_page"]


class FolderError(ValueError):
    """The folder is not a whole result that this release can read."""


def build_page(folders: Sequence[Path], labels: Sequence[str]) -> str:
    """The page for one result of any kind, or a comparison of several runs."""
    return "".join(page_pieces(folders, labels))


def page_pieces(folders: Sequence[Path], labels: Sequence[str]) -> Iterator[str]:
    from sim_dashboards import comparison, folder, fuzz, incident, kernel, page, plan, probe, run, sweep, validation

    results = [folder.Folder(path, label) for path, label in zip(folders, labels, strict=True)]
    builders = {"run": run, "sweep": sweep, "incident": incident, "plan": plan, "validation": validation}
    builders |= {"fuzz": fuzz, "probe": probe, "kernel check": kernel}
    try:
        kinds = [result.summary["kind"] for result in results]
        if len(results) == 1:
            kind = "fuzz" if results[0].fuzz_report else kinds[0]  # a fuzz that failed stores a run
            yield from page.render(*builders[kind].blocks(results[0]))
        elif set(kinds) == {"run"}:
            yield from page.render(*comparison.blocks(results))
        else:
            raise FolderError("Only runs can be compared. Give any other folder on its own.")
    except FolderError:
        raise
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise FolderError(f"{', '.join(labels)}: a file is damaged ({error!r}). Make the run again.") from error
