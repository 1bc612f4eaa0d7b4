"""Hears of each change just before the job makes it, and saves what it would destroy.

A file that is about to be written is first replaced by a new one. So the original never changes: saving it
takes only a hard link, and a real run that has it open goes on using it.

To tell the job's changes from another process's, it counts the changes that it has let through against those
that inotify reports. One more than expected is another's, and so is any change of the stamp after the last.
"""

import errno
import fcntl
import os
import signal
import stat
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from pitfalls.jobs.files import originals, restoring
from pitfalls.jobs.files.caches import Caches
from pitfalls.jobs.files.inotify import Change, Inotify
from pitfalls.jobs.files.restoring import Entry, Summary, is_anothers, look, stamp


class Journal:
    """Paths are absolute. `before` raises OSError if the call must fail, as when it could not be undone."""

    def __init__(self, has_placeholders: bool = False) -> None:
        self.inotify: Inotify | None = None  # only for a guard that hears of every change
        self.unprotected: set[str] = set()  # files that another process had open, and so may be databases
        self.refused: dict[str, str] = {}  # why, by path
        self._entries: dict[str, Entry] = {}
        self._expected: defaultdict[str, Counter[Change]] = defaultdict(Counter)
        self._moving: dict[str, tuple[str, list[int]]] = {}  # by source: the target, and the file
        self._seen: dict[str, list[list[int]]] = {}  # see `settle`
        self._originals, self._caches = originals.Originals(), Caches(has_placeholders)
        self._outputs = set()  # where the user's shell sends what we print
        for descriptor in (1, 2):
            with suppress(OSError):
                self._outputs.add(tuple(stamp(os.fstat(descriptor))[:2]))

    def before(self, action: str, path: str, *arguments: object) -> None:
        """`action` is open, remove, create, retouch or rename."""
        self.catch_up()
        if action in ("remove", "rename"):
            self._fail_if_gone(_with_real_folder(path))
        try:
            getattr(self, f"_{action}")(path, *arguments)
        except OSError as error:
            self.refused[path] = error.strerror or str(error)
            raise

    def _fail_if_gone(self, path: str) -> None:
        """With the call's own error. Let through, it could meet a file that another rank then creates."""
        if self.inotify and path in self._entries and not self._is_in_flux(path):
            os.lstat(path)

    def _open(self, path: str, flags: int) -> None:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        path = _with_real_folder(path) if is_exclusive else os.path.realpath(path)
        if path in self._caches:
            return
        now, writes = look(path), bool(flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC))
        if now is None or is_exclusive or not writes:
            if self._is_in_flux(path) or (now is None and flags & os.O_CREAT and self._can_create(path)):
                self._expect(path, Change.CLOSED if writes else Change.CREATED)
            return
        # A file in flux may have been moved since that look, and the call will then create a new one.
        if not stat.S_ISREG(now.st_mode) or not (self._is_in_flux(path) or os.access(path, os.W_OK)):
            return
        if path not in self._entries:
            is_lock = path.endswith(".lock") and not now.st_size  # a new file would be another lock
            if is_lock or tuple(stamp(now)[:2]) in self._outputs:
                return
            if flags & os.O_RDWR and not flags & (os.O_TRUNC | os.O_APPEND) and _is_being_written(path):
                self.unprotected.add(path)  # replacing it would break the other's locks
                return
        self._expect(path, Change.CLOSED)
        target, moved = self._moving.get(path, (path, []))
        if moved == stamp(now)[:2]:  # another rank's rename has been let through, and may come second
            self._expect(target, Change.CLOSED)
        with suppress(FileNotFoundError):  # or it came first
            if os.lstat(path).st_nlink > 1:
                self._replace(path, now, is_emptied=bool(flags & os.O_TRUNC))

    def _replace(self, path: str, now: os.stat_result, is_emptied: bool) -> None:
        new = os.path.join(os.path.dirname(path), f".pitfalls-{os.urandom(6).hex()}")
        self._originals.record(Entry(new))
        try:
            if is_emptied:
                os.close(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_EXCL))
                os.chmod(new, stat.S_IMODE(now.st_mode) | stat.S_IWUSR)
            else:
                originals.copy(path, new)
            self._expect(path, Change.MOVED_HERE)
            os.replace(new, path)
        finally:
            with suppress(OSError):
                os.unlink(new)

    def _remove(self, path: str) -> None:
        if self._is_there(path := _with_real_folder(path)):
            self._expect(path, Change.GONE)

    def _create(self, path: str) -> None:
        """A folder, a link or a pipe. None of them replaces anything."""
        path = _with_real_folder(path)
        if self._is_in_flux(path) or (look(path) is None and self._can_create(path)):
            self._expect(path, Change.CREATED)

    def _retouch(self, path: str, follows_link: bool = True) -> None:
        """Its mode or its times."""
        if self._is_there(path := os.path.realpath(path) if follows_link else _with_real_folder(path)):
            self._expect(path, Change.RETOUCHED)

    def _rename(self, source: str, target: str) -> None:
        source, target = _with_real_folder(source), _with_real_folder(target)
        if not self._can_create(target) or target.startswith(source + os.sep):
            return
        if not self._is_there(source):  # it may yet appear before the call is made
            if target not in self._entries and os.path.isfile(target):
                self._entry(target)
            return
        now = look(source)
        if now and stat.S_ISDIR(now.st_mode) and [now.st_dev] != stamp(look(os.path.dirname(target)))[:1]:
            return  # it will fail, and `mv` will then copy and delete
        self._expect(source, Change.GONE)
        self._expect(target, Change.MOVED_HERE)
        self._expected[target][Change.CLOSED] += self._expected[source][Change.CLOSED]
        if now and stat.S_ISREG(now.st_mode):
            self._moving[source] = target, stamp(now)[:2]
        for old in _contents(source) if now and stat.S_ISDIR(now.st_mode) else ():
            new = target + old[len(source) :]
            self._entry(old)
            if entry := self._entry(new):  # inotify reports only the folder's move
                self._expected[new][Change.CLOSED] += self._expected[old][Change.CLOSED]
                entry.left = None if self._is_in_flux(new) or not self.inotify else stamp(look(old))
                self._originals.record(entry)
                if self.inotify:
                    self.inotify.watch(os.path.dirname(old), os.path.dirname(new))

    def _is_in_flux(self, path: str) -> bool:
        """Whether a change has been let through that may not have happened yet."""
        return path in self._expected and self._expected[path].total() > 0

    def _is_there(self, path: str) -> bool:
        return self._is_in_flux(path) or look(path) is not None

    def _can_create(self, path: str) -> bool:
        return self._is_there(os.path.dirname(path))

    def _entry(self, path: str) -> Entry | None:
        """Saves what is there, unless it is the job's own."""
        if f"{os.sep}{originals.PREFIX}" in path:
            raise PermissionError(errno.EPERM, "the originals of the job's files are kept there")
        now, entry = look(path), self._entries.get(path)
        if path in self._caches or (now and stat.S_ISSOCK(now.st_mode)):
            return None
        if entry is None or is_anothers(entry, now):
            earlier = [*entry.earlier, *filter(None, [entry.saved])] if entry else []
            entry = Entry(path, now.st_mode if now else 0, earlier=earlier)
            if now and not stat.S_ISDIR(now.st_mode):
                entry.before = entry.left = stamp(now)
                entry.saved = self._originals.save(path, now)
            self._entries[path] = entry
            self._originals.record(entry)
        entry.is_shared = False
        return entry

    def _expect(self, path: str, change: Change) -> None:
        if entry := self._entry(path):
            self._expected[path][change] += 1
            self._seen[path] = [stamp(look(path))]
            if self.inotify:
                self.inotify.watch(os.path.dirname(path))
            if entry.left is not None:
                entry.left = None
                self._originals.record(entry)

    def catch_up(self) -> None:
        for path, change in self.inotify.changes() if self.inotify else ():
            if entry := self._entries.get(path):
                if self._expected[path][change]:
                    self._expected[path][change] -= 1
                    if not self._is_in_flux(path):
                        self._seal(entry)
                elif change in (Change.CLOSED, Change.MOVED_HERE, Change.GONE):
                    entry.is_shared = True
                    with suppress(OSError):
                        self._originals.record(entry)

    def settle(self, find_open_files: Callable[[], Collection[str]]) -> None:
        """In place of inotify: the job is done with a file that has changed, is closed, and now stays so."""
        open_files = find_open_files() if self._seen else ()
        for path, stamps in list(self._seen.items()):
            if path not in open_files and (now := stamp(look(path))) != stamps[0]:
                if now == stamps[-1]:
                    self._expected[path].clear()
                    self._seal(self._entries[path])
                else:
                    stamps[1:] = [now]

    def _seal(self, entry: Entry) -> None:
        entry.left = stamp(look(entry.path))
        self._seen.pop(entry.path, None)
        with suppress(OSError):  # the journal on disk is only for the case that we are killed
            self._originals.record(entry)

    def restore(self) -> Summary:
        """Once the job's processes are gone."""
        for entry in self._entries.values():
            now = look(entry.path)
            entry.is_shared |= bool(now and stat.S_ISREG(now.st_mode) and _is_being_written(entry.path))
        summary = restoring.restore(list(self._entries.values()))
        self._originals.close(summary)
        return summary


def _with_real_folder(path: str) -> str:
    folder, name = os.path.split(path.rstrip(os.sep))
    return os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(folder), name)


def _contents(folder: str) -> Iterator[str]:
    for parent, folders, files in os.walk(folder):
        yield from (os.path.join(parent, name) for name in folders + files)


def _is_being_written(path: str) -> bool:
    """Linux grants no lease for reading on a file that any process has open for writing."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), open(path, "rb", 0) as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default for a broken lease would kill us
        try:
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return _grants_leases(os.path.dirname(path))
    return False


def _grants_leases(folder: str) -> bool:
    """NFS refuses a lease with the same error, whoever has the file open. It has no unnamed files either."""
    try:
        os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        return False
    return True
