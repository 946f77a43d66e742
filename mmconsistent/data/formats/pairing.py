"""Reading the formats that have a label file per image. Every label file finds its image, or is reported."""

import filecmp
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from mmconsistent.data.formats.files import read_lines
from mmconsistent.data.formats.locate import locate_images, usual_folders
from mmconsistent.data.formats.places import ImageIndex
from mmconsistent.data.formats.records import Record, gather
from mmconsistent.data.formats.source import Findings, Reading, Source
from mmconsistent.data.images import PathList, find_images

Parser = Callable[[Path, Findings], Record]


class Pairing:
    """The label files and the images of one part, which a data file may put together from several ``pieces``.

    ``images`` is a folder that replaces the pieces' own images.
    """

    def __init__(self, pieces: Sequence[Source], images: Path | None, findings: Findings) -> None:
        self.pieces, self.folder, self.findings = pieces, images, findings
        own_images = dict.fromkeys(image for piece in pieces for image in piece.images)
        self._pool = list(own_images if images is None else find_images(images))
        self._index = ImageIndex(self._pool)
        self._images_of = {file: self._index.find(file) for piece in pieces for file in piece.label_files}
        parts = [self._members(piece) for piece in pieces]
        self.files = list(dict.fromkeys(file for files, _ in parts for file in files))
        self.images = list(dict.fromkeys(image for _, own in parts for image in own))

    def read(self, parse: Parser) -> tuple[list[Record], list[str]]:
        """A record for each labelled image, and that image's path."""
        records = []
        for file in self.files:
            try:
                records.append(parse(file, self.findings))
            except ValueError as error:
                self.findings.fault(file, error)
        found = [self._images(record) for record in records]
        lost = [record for record, images in zip(records, found, strict=True) if not images]
        expected = iter(self._expected_paths(lost))
        record_of: dict[str, Record] = {}
        for record, images in zip(records, found, strict=True):
            own = images or [next(expected)]
            if not images and not Path(own[0]).is_file() and self._is_orphan(record):
                continue
            for image in own:
                first = record_of.setdefault(image, record).file
                if first != record.file and not filecmp.cmp(first, record.file, shallow=False):
                    self.findings.dispute(record.file, f"{first} labels the same image differently; remove one of them")
        return list(record_of.values()), list(record_of)

    def gather(self, records: Sequence[Record], paths: Sequence[str], classes: Sequence[str] | None = None) -> Reading:
        reading = gather(records, paths, self.findings, self.pieces[0].task, classes)
        # An image whose label file is faulty, or is in no list, is not unlabelled.
        known = {*paths, *(image for images in self._images_of.values() for image in images)}
        unlabeled = [*reading.labelled.unlabeled, *(image for image in self.images if image not in known)]
        known.update(unlabeled)
        is_single = self.pieces[0].path in self._images_of
        return replace(
            reading,
            labelled=replace(reading.labelled, unlabeled=PathList(unlabeled)),
            files=[*self.files, *(piece.path for piece in self.pieces if piece.path.is_file())],
            neighbours=[] if is_single else [image for image in reading.neighbours if image not in known],
        )

    def _images(self, record: Record) -> list[str]:
        """The label file's own name comes first: renaming a pair of files leaves a stale name inside."""
        own, stated = self._images_of[record.file], posixpath.basename(record.image.replace("\\", "/"))
        if not stated:
            if len(own) > 1:
                self.findings.warn(record.file, "several images have its name, and each gets these labels")
            return own
        if own:
            return [next((image for image in own if Path(image).name == stated), own[0])]  # tells a.jpg from a.png
        return self._index.find(record.file, stated)[:1]

    def _expected_paths(self, lost: Sequence[Record]) -> list[str]:
        """For label files whose image is in none of the known folders."""
        paths: dict[Path, str] = {}
        by_folder: dict[Path, list[Record]] = {}
        for record in lost:
            by_folder.setdefault(record.file.parent, []).append(record)
        for folder, records in by_folder.items():
            names = [record.image or record.file.stem for record in records]
            found = locate_images(names, self.folder, usual_folders(folder / "labels.xml"))
            paths.update(zip((record.file for record in records), found, strict=True))
        return [paths[record.file] for record in lost]

    def _is_orphan(self, record: Record) -> bool:
        """Reports a file that names no image itself, among files that have images. Others have a missing image."""
        if record.image or not self._pool:
            return False
        if record.boxes:
            self.findings.dispute(record.file, "no image has this label file's name; add the image, or remove the file")
        return True

    def _members(self, piece: Source) -> tuple[Sequence[Path], Sequence[str]]:
        """A folder of images that is given apart, or lies around a single label file, may hold other splits too."""
        if piece.path.is_dir():
            return piece.label_files, piece.images if self.folder is None else []
        return (piece.label_files, []) if piece.path in self._images_of else self._listed(piece)

    def _listed(self, piece: Source) -> tuple[list[Path], list[str]]:
        listing = piece.path
        lines = read_lines(listing)
        files_of: dict[str, list[Path]] = {}
        for file, images in self._images_of.items():
            for image in images:
                files_of.setdefault(image, []).append(file)
        by_id = _files_by_id(piece.label_files) if piece.kind == "voc" else {}
        folders = [listing.parent, listing.parent.parent, *_common_folder(self._pool)]
        files, images = [], []
        for line, image in zip(lines, locate_images(lines, self.folder, folders), strict=True):
            name = line.replace("\\", "/")
            # An entry may be an image's name or path, and VOC's lists of single classes add a column.
            spellings = (name, name.rpartition(".")[0], Path(name).stem, name.split()[0])
            if image not in files_of and not Path(image).is_file():
                image = next(iter(self._index.find(listing.parent / name, posixpath.basename(name))), image)
            if own := next(([by_id[key]] for key in spellings if key in by_id), files_of.get(image)):
                files += own
                images += [image] if image in files_of else []
            elif Path(image).is_file():
                images.append(image)
            else:
                self.findings.fault(listing, f"it lists '{line}', but there is no such image")
        for file in piece.label_files:
            if piece.kind == "yolo" and not self._images_of[file]:
                self.findings.warn(file, "no image has this label file's name")
        return files, images


def read_per_image(source: Source, images: Path | None, parse: Parser) -> Reading:
    pairing = Pairing([source], images, Findings())
    return pairing.gather(*pairing.read(parse))


def _common_folder(images: Sequence[str]) -> list[Path]:
    return [Path(posixpath.commonpath({posixpath.dirname(image) for image in images}))] if images else []


def _files_by_id(files: Sequence[Path]) -> dict[str, Path]:
    """VOC's lists name the XML files by their paths below ``Annotations``."""
    folder = Path(posixpath.commonpath({file.parent for file in files}))
    folder = next((above for above in [folder, *folder.parents] if above.name.lower() == "annotations"), folder)
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}
