"""The test's side of injector.c: the board that they share, and the names of the places on it."""

import ctypes
import enum
import mmap
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

DEPTH, NAME_SIZE, MAX_PATH, MAX_RANGES, MAX_SITES, MODULE_SHIFT = 3, 24, 512, 256, 8192, 32
MODULES = {1: "bin/outboard", 2: "lib/outboard/libcuda.so.1", 3: "lib/liboutboard.so.1"}
PADDING = 64  # between functions


class Mode(enum.IntEnum):
    IDLE, CENSUS, ONCE, LASTING, KILL = range(5)


class Resource(enum.IntEnum):
    NOTHING, MEMORY, PROCESSES, DESCRIPTORS, DISK = range(5)


@dataclass(frozen=True, order=True)
class Site:
    role: str
    function: str
    frames: tuple[int, ...]
    hits: int = field(default=0, compare=False)
    needed: Resource = field(default=Resource.NOTHING, compare=False)


class RawSite(ctypes.Structure):
    _fields_ = (
        ("role", ctypes.c_char * NAME_SIZE),
        ("function", ctypes.c_char * NAME_SIZE),
        ("frames", ctypes.c_uint64 * DEPTH),
    )

    def read(self, **more):
        return Site(self.role.decode(), self.function.decode(), tuple(self.frames), **more)


class Tally(ctypes.Structure):
    _fields_ = (("hash", ctypes.c_uint64), ("hits", ctypes.c_uint32), ("needed", ctypes.c_uint32), ("where", RawSite))


class Board(ctypes.Structure):
    _fields_ = (
        ("mode", ctypes.c_uint32),
        ("hits_to_go", ctypes.c_int32),
        ("struck", ctypes.c_int32),
        ("lacking", ctypes.c_uint32),
        ("target", RawSite),
        ("crash_signal", ctypes.c_uint64),
        ("crash", RawSite),
        ("worker_read_key", ctypes.c_uint64),
        ("key_file", ctypes.c_char * MAX_PATH),
        ("own_code", ctypes.c_uint64 * 2 * MAX_RANGES),
        ("census", Tally * MAX_SITES),
    )

    @classmethod
    def create(cls, path, own_code):
        with open(path, "w+b") as file:
            file.truncate(ctypes.sizeof(cls))
            board = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        board.own_code[: len(own_code)] = own_code
        return board

    def arm(self, mode, site, hit):
        self.target = RawSite(site.role.encode(), site.function.encode(), site.frames)
        self.hits_to_go, self.mode = hit, mode

    def sites(self):
        return [each.where.read(hits=each.hits, needed=Resource(each.needed)) for each in self.census if each.hits]


def output_of(*command, given=None):
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


class Symbols:
    """Our own code is what has debug information: the libraries that we link have none."""

    def __init__(self, build_dir):
        self.files = {number: build_dir / name for number, name in MODULES.items()}
        self.own_code, self.known = [], {}
        for number, file in self.files.items():
            table = re.findall(r"^ +(\w{16}) (\w{16})$", output_of("readelf", "--debug-dump=aranges", file), re.M)
            for offset, size in sorted((int(offset, 16), int(size, 16)) for offset, size in table if int(offset, 16)):
                start = number << MODULE_SHIFT | offset
                is_next = self.own_code and start <= self.own_code[-1][1] + PADDING
                self.own_code.append((self.own_code.pop()[0] if is_next else start, start + size + 1))

    def is_own(self, place):
        return any(start <= place < end for start, end in self.own_code)

    def learn(self, sites):
        wanted = {place for site in sites for place in site.frames if self.is_own(place)} - self.known.keys()
        for number, file in self.files.items():
            places = [place for place in wanted if place >> MODULE_SHIFT == number]
            calls = "".join(f"{place - 1 - (number << MODULE_SHIFT):x}\n" for place in places)
            lines = output_of("addr2line", "--functions", "--exe", file, given=calls).splitlines() if places else []
            for place, function, line in zip(places, lines[::2], lines[1::2], strict=True):
                self.known[place] = f"{function}@{Path(line.split()[0]).name}"

    def name(self, site):
        self.learn([site])
        callers = [self.known.get(place, "(library)") for place in site.frames if place]
        return f"{site.role}: {' < '.join([site.function, *callers])}"
