"""Tells training images from held-out ones, by the names of their folders or arrays."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..errors import RunError, listed

TRAIN, TEST, VALIDATION = ROLES = "train", "test", "validation"
WORDS = {
    TRAIN: "trainval|training|train|trn",
    TEST: "testing|tests|test|tst",
    VALIDATION: "validation|validating|validate|valid|val|evaluation|eval|dev|holdout",
}
FILLER = "datasets?|data|sets?|splits?|images?|imgs?|pics|files|[abx]"
WHOLE_WORD = {role: re.compile(f"({FILLER})?({w})({FILLER})?") for role, w in WORDS.items()}
SPELLINGS = {"t10k": "test", r"h[eo]ld[-_ ]?out": "holdout", r"train[-_ +]?val[a-z]*": "trainval"}

Route = tuple[str, ...]  # the names on the way to a folder or an array


class Label(NamedTuple):
    role: str | None
    rest: str  # the name's other words
    is_whole_word: bool = False  # in "test_tube", and not in "contest"


def label_of(name: str) -> Label:
    name = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    for spelling, word in SPELLINGS.items():
        name = re.sub(spelling, word, name)
    words = [word for word in re.findall(r"[^\W\d_]+", name) if not re.fullmatch(FILLER, word)]
    found = {role: w for role in ROLES for w in words if WHOLE_WORD[role].fullmatch(w)}
    if TRAIN in found and TEST in found:  # as in "train_test_split"
        return Label(None, "".join(words))
    if found:
        return Label(next(iter(found)), "".join(w for w in words if w not in found.values()), True)
    text = "".join(words)
    role = next((role for role in ROLES if re.search(WORDS[role], text)), None)
    return Label(role, re.sub(WORDS[role], "", text) if role else text)


def precedence(route: Route) -> tuple[float, int]:
    """Least for that one of a linked folder's names which says most about its role."""
    for distance, label in enumerate(map(label_of, reversed(route))):
        if label.role and label.is_whole_word:
            return distance, ROLES.index(label.role)
    return math.inf, 0


class Division(NamedTuple):
    train: set[Route]
    test: set[Route]
    notes: list[str]


class Layout:
    """Routes, seen from the last folder that they all share."""

    def __init__(self, routes: Iterable[Route]) -> None:
        self.routes = sorted(routes)
        ends = zip(self.routes[0], self.routes[-1], strict=False)
        self.shared = next((k for k, (a, b) in enumerate(ends) if a != b), len(self.routes[0]))
        names = {name for route in self.routes for name in route[self.shared :]}
        self.labels = {name: label_of(name) for name in names}
        self.known = {label[:2] for label in self.labels.values()}

    def is_sure(self, label: Label) -> bool:
        """As "val" is, and "seg_test" beside "seg_train". "test_tube" may be a class."""
        partners = [TEST, VALIDATION] if label.role == TRAIN else [TRAIN]
        if any((role, label.rest) in self.known for role in partners):
            return True
        return label.is_whole_word and (not label.rest or (None, label.rest) in self.known)

    def role(self, route: Route, trusting: bool) -> str | None:
        """The outermost name decides, but a training folder may hold its own held-out one."""
        labels = [self.labels[name] for name in route[self.shared :] if self.labels[name].role]
        roles = [label.role for label in labels if self.is_sure(label)]
        if trusting and not roles:
            roles = [label.role for label in labels if label.is_whole_word][:1]
        return next((role for role in roles if role != TRAIN), TRAIN if roles else None)

    def by_role(self, trusting: bool) -> dict[str | None, set[Route]]:
        groups: dict[str | None, set[Route]] = {role: set() for role in (*ROLES, None)}
        for route in self.routes:
            groups[self.role(route, trusting)].add(route)
        return groups

    def tops(self, routes: Iterable[Route]) -> set[str]:
        return {route[self.shared] for route in routes if len(route) > self.shared}

    def named(self, routes: Iterable[Route]) -> str:
        """Each as far as the name that gives its role."""

        def short(route: Route) -> str:
            for end, name in enumerate(route[self.shared :], self.shared + 1):
                if self.labels[name].is_whole_word:
                    return "/".join(route[:end])
            return "/".join(route[: self.shared + 1]) or "the files at the top"

        return listed(sorted(set(map(short, routes))))

    def unclear(self, place: str, routes: Iterable[Route]) -> RunError:
        return RunError(
            f"{place}: it is unclear which images to train on, given {self.named(routes)}. "
            "Name those that you mean as DATA, or call them train, val and test"
        )

    def divided(self, place: str, groups: Mapping[str | None, set[Route]]) -> Division:
        everything, held = set(self.routes), groups[TEST] | groups[VALIDATION]
        if not held or everything in (groups[TEST], groups[VALIDATION]):
            return Division(everything, set(), [])
        train, test = groups[TRAIN] or groups[None], groups[TEST] or groups[VALIDATION]
        if not train:
            raise self.unclear(place, held)
        notes = [f"Held out as test images: {self.named(test)}"]
        if rest := everything - train - test:
            notes.append(f"Left out: {self.named(rest)}")
        return Division(train, test, notes)


def divide_arrays(routes: Iterable[Route], place: str) -> Division:
    layout = Layout(routes)
    return layout.divided(place, layout.by_role(trusting=True))


def divide_folders(counts: Mapping[Route, int], place: str) -> Division:
    """`counts` has the pictures directly in each folder. Folders may be classes, too."""
    layout = Layout(counts)
    sure, groups = layout.by_role(trusting=False), layout.by_role(trusting=True)
    doubted, plain = sure[None] - groups[None], layout.tops(groups[None])
    among_classes = len(plain) >= max(2, len(layout.tops(set(counts) - groups[None])))
    doubted_held = doubted - groups[TRAIN]
    if doubted_held and not among_classes and (plain or not groups[TRAIN]):
        raise layout.unclear(place, doubted_held)
    division = layout.divided(place, sure if among_classes else groups)

    train, test, unused = (
        sum(counts[route] for route in routes)
        for routes in (division.train, division.test, groups[None] - division.train)
    )
    # "train" may be one class of many, and the only pictures beside "test" may be previews.
    if 2 * unused > sum(counts.values()) if division.train <= groups[TRAIN] else test > train:
        raise layout.unclear(place, set(counts) - groups[None])
    if classes := doubted_held & division.train:
        division.notes.append(f"Trained on, as classes: {layout.named(classes)}")
    return division
