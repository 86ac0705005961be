"""`radioscape backup` and `radioscape restore`."""

import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

import click

from radioscape._core.filesystem import check_output_path, check_replaceable, write_atomically
from radioscape.errors import InputError, UnavailableError
from radioscape_cli.messages import print_message

if TYPE_CHECKING:
    from radioscape_services.backup.archive import BackupScope

_REDIS_TIMEOUT_S = 120  # swapping in the keys of a full platform takes longer than a service's socket timeout

data_dir_option = click.option(
    "--data-dir",
    type=click.Path(path_type=Path, file_okay=False),
    help="The data directory of `up`, running or not.  [default: RADIOSCAPE_REDIS_URL if set, otherwise up's default]",
)


@contextmanager
def open_backup_scope(data_dir: Path | None, must_exist: bool) -> Iterator["BackupScope"]:
    """Connect to the Redis of `data_dir` or RADIOSCAPE_REDIS_URL, starting a private server if none is running."""
    import redis

    from radioscape._core.filesystem import get_home_directory
    from radioscape_services.backup.archive import BackupScope
    from radioscape_services.runtime.settings import load_settings
    from radioscape_services.runtime.store import connect_redis, describe_error
    from radioscape_services.server.private_redis import NO_CREDENTIALS, attach_or_start_redis, get_log_directory

    with ExitStack() as stack:
        overrides = {}
        if data_dir or not os.environ.get("RADIOSCAPE_REDIS_URL"):
            data_dir = data_dir or get_home_directory()
            if must_exist and not (data_dir / "redis").is_dir():
                raise InputError(f"{data_dir} holds no platform's data; give --data-dir or set RADIOSCAPE_REDIS_URL")
            url = stack.enter_context(attach_or_start_redis(data_dir))
            overrides = NO_CREDENTIALS | {"redis_url": url, "redis_log_dir": get_log_directory(data_dir)}
        settings = load_settings(host="127.0.0.1", **overrides)  # nothing listens, so no token is needed
        store = stack.enter_context(connect_redis(settings))
        store.connection_pool.connection_kwargs["socket_timeout"] = _REDIS_TIMEOUT_S
        try:
            yield BackupScope(store, settings)
        except redis.RedisError as error:
            raise UnavailableError(describe_error(error)) from None


def _is_backup(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return {"manifest.json", "keys/0.json"}.issubset(archive.namelist())


@click.command("backup")
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False, allow_dash=True))
@click.option("--overwrite", is_flag=True, help="Replace an existing FILE even if it is not a backup.")
@data_dir_option
def backup_command(file: Path, overwrite: bool, data_dir: Path | None) -> None:
    """Back up a platform's user data to FILE, or to standard output for -."""
    if str(file) == "-" and sys.stdout.isatty():
        raise InputError("a terminal would damage the backup; redirect it, and give kubectl exec no -t")
    if str(file) != "-":
        check_output_path(file)
        check_replaceable(file, _is_backup, "a backup", overwrite)

    from radioscape_services.backup.snapshot import save_backup

    with open_backup_scope(data_dir, must_exist=True) as scope:
        if str(file) == "-":
            save_backup(scope, sys.stdout.buffer)
            return
        with write_atomically(file) as temporary_path:
            temporary_path.unlink(missing_ok=True)  # a backup is private even if the file that it replaces was not
            temporary_path.touch(0o600, exist_ok=False)
            with temporary_path.open("wb") as output:
                save_backup(scope, output)


@click.command("restore")
@click.argument("file", type=click.File("rb"))
@click.option("--replace", is_flag=True, help="Discard the platform's current data.")
@data_dir_option
def restore_command(file: IO[bytes], replace: bool, data_dir: Path | None) -> None:
    """Restore the backup in FILE, or on standard input for -. Running services need no restart."""
    from radioscape_services.backup.archive import MAX_BACKUP_BYTES, BackupReader
    from radioscape_services.backup.restore import restore_backup

    source_name = "standard input" if file.name == "<stdin>" else file.name
    with ExitStack() as stack:
        if not file.seekable():  # the complete archive is validated before any key is written
            seekable_file = stack.enter_context(tempfile.TemporaryFile())
            while seekable_file.write(file.read(2**20)):
                if seekable_file.tell() > MAX_BACKUP_BYTES:
                    raise InputError(f"{source_name}: a backup may hold at most {MAX_BACKUP_BYTES >> 30} GiB")
            file = seekable_file
        backup = BackupReader(file, source_name)
        with open_backup_scope(data_dir, must_exist=False) as scope:
            scope.store.check_storage()
            restore_backup(scope, backup, replace)
            scope.store.sync_log()
    print_message(f"restored the backup of {backup.created}")
