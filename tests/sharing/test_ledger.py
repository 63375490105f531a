import fcntl
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress

import pytest

import kvcached
from kvcached.sharing import clerk, control
from kvcached.sharing.folder import Folder
from kvcached.sharing.ledger import Entry, Reader, Snapshot
from kvcached.sharing.row import FORMAT, Row
from kvcached.sizes import MiB
from tests.support.waiting import holds_for, wait_until

HOLDER = """
import os, sys
from kvcached.memory.device import host_device
from kvcached.settings import Settings
from kvcached.sharing.member import Member
member = Member(host_device(), Settings.from_environment(), "holder", os.urandom(4).hex())
member.start()
member.claim_base(6 << 20)
if "fork" in sys.argv and os.fork():
    os._exit(0)
print("holding", flush=True)
sys.stdin.read()
"""


def names():
    return [tenant.ipc for tenant in kvcached.tenants()]


def holder(*args, prefix=()):
    process = subprocess.Popen(
        [*prefix, sys.executable, "-c", HOLDER, *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert process.stdout.readline() == b"holding\n"
    return process


def unshare(*options):
    command = ["unshare", "--user", "--map-root-user", *options]
    if not shutil.which("unshare") or subprocess.run([*command, "true"]).returncode:
        pytest.skip("this machine does not allow namespaces")
    return command


def test_default_names_are_made_unique_even_when_chosen_at_once(join):
    threads = [threading.Thread(target=join, args=("m", str(n))) for n in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(set(names())) == 6


def test_a_chosen_name_that_is_taken_is_an_error_unless_by_the_same_engine(join):
    join(ipc_name="chat", engine="one")
    join(ipc_name="chat", engine="one")
    with pytest.raises(kvcached.SettingError, match=f"'chat' is in use by pid {os.getpid()}"):
        join(ipc_name="chat")
    assert names() == ["chat"]


def test_of_claims_made_at_once_only_those_that_fit_are_granted(join):
    members = [join(budget="10M") for _ in range(8)]
    for member in members:
        member.update(base=3 * MiB)
    wait_until(lambda: sum(member.row.held for member in members) == 10 * MiB)
    holds_for(lambda: sum(member.row.held for member in members) == 10 * MiB, 0.3)


def test_a_wait_ends_with_an_error_that_names_the_holder(join):
    hog = join(ipc_name="hog", budget="10M")
    hog.update(demand=9 * MiB, wanted=9 * MiB)
    wait_until(lambda: hog.cover(9 * MiB))
    with pytest.raises(kvcached.OutOfMemory, match=r"hog \(pid \d+\) holds .* 9.0 MiB of KV"):
        join(wait_timeout=0.2).claim_base(4 * MiB)


def test_a_forked_child_does_not_keep_its_dead_parent_alive(ledger):
    with holder("fork") as parent:
        parent.wait()
        assert names() == []
    assert list(ledger.iterdir()) == []


def test_tenants_in_separate_pid_namespaces_are_told_apart(ledger):
    prefix = unshare("--pid", "--fork", "--kill-child")
    with holder(prefix=prefix) as first, holder(prefix=prefix):
        assert [(t.ipc, t.pid) for t in kvcached.tenants()] == [("holder", 1), ("holder-2", 1)]
        first.kill()
        wait_until(lambda: names() == ["holder-2"])


def test_on_a_full_tmpfs_members_go_on_and_a_newcomer_is_told(ledger):
    code = (
        HOLDER.split('if "fork"')[0]
        + """
try:
    open(os.environ["KVCACHED_DIR"] + "/filler", "wb", 0).write(bytes(1 << 20))
except OSError:
    pass
member.claim_base(12 << 20)
print("grown")
Member(host_device(), Settings.from_environment(), "late", "late")
"""
    )
    ledger.mkdir()
    script = 'mount -t tmpfs -o size=64k none "$KVCACHED_DIR" && exec "$0" -c "$1"'
    command = [*unshare("--mount"), "sh", "-c", script, sys.executable, code]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "grown\n"
    assert f"Cannot join the ledger in {ledger}: No space left on device" in result.stderr


def test_a_newcomer_is_told_of_a_live_tenant_of_another_version(join, ledger):
    ledger.mkdir()
    path = ledger / "host.future.row"
    path.write_bytes(Row("future").encode().replace(b"row %d" % FORMAT, b"row 99"))
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(kvcached.LedgerError, match=r"format 99.*same version"):
            join()
    join()
    assert not path.exists()


def test_nothing_is_claimed_while_a_live_row_is_unreadable(join, ledger):
    member, path = join(), ledger / "host.silent.row"
    member.claim_base(MiB)
    with (ledger / "draft").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        (ledger / "draft").rename(path)
        member.update(base=2 * MiB)
        member.await_verdict()
        holds_for(lambda: member.row.held == MiB, 0.5)
        assert str(path) in member.holders()
    wait_until(lambda: member.row.held == 2 * MiB)


def test_a_newcomer_to_a_deleted_ledger_does_not_overdraw(join, ledger):
    hog = join(budget="10M")
    hog.update(demand=10 * MiB, wanted=10 * MiB)
    wait_until(lambda: hog.cover(10 * MiB))
    shutil.rmtree(ledger, ignore_errors=True)
    with pytest.raises(kvcached.OutOfMemory):
        join(budget="10M", wait_timeout=0.3).claim_base(MiB)
    assert len(names()) == 2


def test_a_tenant_whose_files_are_deleted_twice_between_two_looks_is_not_taken_for_dead(ledger):
    folder, row = Folder.of(ledger), Row("a", device="host", held=MiB)
    with closing(Entry(folder, row)) as entry, closing(Reader(folder)) as reader:
        assert reader.read().rows == [row]
        shutil.rmtree(ledger)
        entry.repair(row)
        shutil.rmtree(ledger)
        snapshot = reader.read()
        assert snapshot.rows == [row] and snapshot.unreadable
        # If it dies before it has put them back, it is not waited for for ever.
        entry.close()
        wait_until(lambda: reader.read() == Snapshot())


@pytest.mark.parametrize(
    "message",
    [
        b"\xff\x00",
        b"[]",
        b'{"id":"x","trim":0,"set":{"weight":0}}',
        b'{"id":1,"trim":0,"set":{"limit":"a"}}',
    ],
)
def test_nonsense_at_the_doorbell_is_ignored(join, ledger, message):
    member = join()
    next(ledger.glob("*.bell")).write_bytes(message + b"\n")
    member.claim_base(MiB)
    assert (member.row.weight, member.row.limit) == (1, None)


def test_the_largest_row_fits_its_page_and_comes_back_equal():
    big, now = 10**15, 1_800_000_000.123456
    sizes = [name for name, value in vars(Row("")).items() if value is None or value == 0]
    histogram = {"counts": [10**9] * 13, "sum": now}
    row = Row(
        "f" * 32,
        device="G" * 40,
        name="\U00020000" * 68,
        engine="9" * 20,
        cache=((now, big),) * 25,
        answers=(("c" * 12, 10**9, ""),) * 3 + (("c" * 12, 10**9, "é" * 300),),
        metrics={"map": histogram, "reclaim": histogram, "starved": now},
        **dict.fromkeys(sizes, big),
    )
    assert Row.decode(row.encode()) == row


def test_files_are_as_private_as_their_folder(join, ledger):
    join().close()
    assert ledger.stat().st_mode & 0o777 == 0o700
    for folder_mode, file_mode in ((0o700, 0o600), (0o770, 0o660)):
        ledger.chmod(folder_mode)
        member = join()
        assert [path.stat().st_mode & 0o777 for path in ledger.iterdir()] == [file_mode] * 2
        member.close()


@pytest.mark.parametrize("flaw", ["open", "link", "foreign"])
def test_a_default_folder_that_others_could_use_is_refused(tmp_path, flaw):
    path = tmp_path / "default"
    if flaw == "link":
        path.symlink_to(tmp_path)
    else:
        path.mkdir(mode=0o755 if flaw == "open" else 0o700)
    if flaw == "foreign":
        with suppress(PermissionError):
            os.chown(path, 12345, 12345)
        if path.stat().st_uid == os.geteuid():
            pytest.skip("only root can make another user's folder")
    for use in (Folder.create, Folder.names):
        with pytest.raises(kvcached.LedgerError, match="not a folder private to this user"):
            use(Folder(path, private=True))


def test_a_start_outwaits_its_timeout_while_a_neighbour_is_starting(join):
    first, second = join(), join(wait_timeout=0.1)
    size = first.unclaimed() * 2 // 3
    first.claim_fixed(size)
    second.await_verdict()
    waiter = threading.Thread(target=second.claim_fixed, args=(size,))
    waiter.start()
    holds_for(waiter.is_alive, 1.5)
    first.claim_fixed(MiB)
    waiter.join()
    assert second.row.fixed == size


def test_a_tenant_keeps_its_name_while_an_older_newcomer_bids_for_it(join, ledger):
    member = join()
    bid = member.row.but(id="0", engine="other", joining=True)
    with closing(Entry(Folder.of(ledger), bid)) as entry:
        member.await_verdict()
        assert (member.row.name, names()) == ("model", ["model"])
        entry.publish(bid.but(joining=False))
        wait_until(lambda: member.row.name != "model")


def test_a_resting_tenant_shows_that_it_lives_and_hears_what_concerns_it(join, monkeypatch):
    monkeypatch.setattr(clerk, "REST_PER_NEIGHBOUR", 600)
    resting, other = join(budget="10M"), join(floor="2M")
    resting.can_ask_device = True
    resting.update(wanted=8 * MiB)
    wait_until(lambda: resting.row.held == resting.verdict.bound == 8 * MiB)
    with closing(control.open_ledger()) as reader:
        later = time.time() + 1
        wait_until(lambda: min(row.beat for row in control.read_rows(reader)) > later)
    other.update(floor=0)
    wait_until(lambda: resting.verdict.bound == 10 * MiB)
    other.claim_base(6 * MiB)
    assert resting.row.held == 4 * MiB
