"""`gpuslice auto` on eight cards, with the manual's settings: jobs of several ranks, and programs that only look."""

import re
import subprocess
from pathlib import Path

import pytest
from conftest import HERE, MANUAL, SETTINGS

# How the launcher's script starts rank $i, and the device that the rank then uses.
STYLES = {
    "each names all": ("CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 {}", "$i"),
    "each names its own": ("CUDA_VISIBLE_DEVICES=$i {}", "0"),
    "its own, slowly, behind timeout": ("sleep 0.4; CUDA_VISIBLE_DEVICES=$i timeout 100 {}", "0"),
    "as torchrun": ("LOCAL_WORLD_SIZE=8 LOCAL_RANK=$i setsid {}", "$i"),
    "with a pipe": ("WORLD_SIZE=8 LOCAL_RANK=$i sh -c \"{} | cat\"", "$i"),
}
I386 = HERE / "../../target/server/i386/lib32"
LOOK = """#!/usr/bin/python3
import ctypes as c, sys
cuda, nvml = c.CDLL("libcuda.so.1"), c.CDLL("libnvidia-ml.so.1")
def ask(function, *words, kind=c.c_uint):
    answer = kind()
    assert function(*words, c.byref(answer)) == 0
    return answer
def mib(index):
    return ask(nvml.nvmlDeviceGetMemoryInfo, ask(nvml.nvmlDeviceGetHandleByIndex_v2, index, kind=c.c_void_p), kind=c.c_ulong * 3)[0] >> 20
nvml.nvmlInit_v2()
for word in sys.stdin:
    print(eval(word), flush=True)
"""


@pytest.fixture(scope="module")
def eight_cards(machine):
    def restart(settings):
        machine.eventually("all have ended", lambda: not machine.status()["tenants"])
        machine.stop_daemon()
        machine.write("/etc/gpuslice/config.toml", settings)
        machine.start_daemon()
        machine.write("/etc/ld.so.conf.d/driver.conf", machine.status()["simulator"])
        machine.sh("ldconfig")

    machine.sh("id inference || useradd inference")
    machine.write("/usr/bin/rank", f"#!/usr/bin/python3\n{(HERE / 'rank.py').read_text()}", 0o755)
    machine.write("/usr/bin/look", LOOK, 0o755)
    sample = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    restart(f"simulate = '{','.join(['h100'] * 8)}'\n{sample}")
    yield
    restart(SETTINGS)


@pytest.fixture
def lab(eight_cards, server):
    server.sh("gpuslice auto on && rm -rf /run/barrier && install -d -m 777 /run/barrier")
    return server


def launch(lab, user, style, meeting=8):
    start, device = STYLES[style]
    rank = start.format(f"rank {device} /run/barrier {meeting}")
    lab.write("/run/launch", f"for i in $(seq 0 7); do {rank} & done; wait")
    return lab.start_as(user, "sh /run/launch")


@pytest.mark.parametrize("style", STYLES)
def test_eight_ranks_are_one_tenant_and_start_together(lab, style):
    blocker = lab.start("gpuslice run --card 7 --memory 100% -- sleep 600")
    lab.eventually("it runs", lambda: lab.status()["tenants"])
    job = launch(lab, "staff1", style, meeting=9)
    assert "waiting in the queue" in lab.line_of(job)
    assert [waiting["request"] for waiting in lab.status()["waiting"]] == ["10 GiB of memory on 8 cards"]
    blocker.kill()
    lab.eventually("all have a context", lambda: len(list(Path("/run/barrier").iterdir())) == 8)
    [tenant] = lab.status()["tenants"]
    assert [len(own["processes"]) for own in tenant["slices"]] == [1] * 8
    Path("/run/barrier/go").touch()
    assert job.communicate(timeout=60)[0].split()[-8:] == ["1" if "own" in style else "8"] * 8


@pytest.mark.parametrize("style", STYLES)
def test_ranks_beyond_their_users_limit_are_all_refused_with_a_command_that_works(lab, style):
    said = launch(lab, "student1", style).communicate(timeout=60)[0]
    assert said.count("its job needs 8 card(s), but user student1 may hold 4 slice(s)") == 8, said
    command = re.search(r"`(gpuslice run .*) COMMAND`", said)[1]
    assert "--cards 4" in command and not list(Path("/run/barrier").iterdir())
    lab.sh(f"su student1 -c '{command} rank 3 /run/barrier 1'")


def test_a_rank_that_picks_its_card_late_does_not_wait_for_its_peers(lab):
    pick = "import os, runpy, sys; os.environ['CUDA_VISIBLE_DEVICES'] = sys.argv.pop(); runpy.run_path('/usr/bin/rank')"
    lab.write("/run/pick.py", pick)
    lab.write("/run/launch", "for i in 0 1 2 3 4; do python3 /run/pick.py 0 /run/barrier 5 $i & done; wait")
    lab.start_as("student1", "sh -c 'sh /run/launch 2>/var/home/student1/said'")
    said = Path("/var/home/student1/said")
    lab.eventually("one is refused", lambda: said.exists() and "its own job holds what it would wait for" in said.read_text())


@pytest.mark.parametrize(("cards", "device", "slices"), [("$i", "0", [1, 1, 1]), ("0,1,2", "$i", [3])])
def test_ranks_that_come_seconds_apart_book_no_card_twice(lab, cards, device, slices):
    lab.write("/run/launch", f"for i in 0 1 2; do CUDA_VISIBLE_DEVICES={cards} rank {device} /run/barrier 4 & sleep 2; done; wait")
    lab.start_as("student1", "sh /run/launch")
    lab.eventually("all have a context", lambda: len(list(Path("/run/barrier").iterdir())) == 3)
    assert [len(tenant["slices"]) for tenant in lab.status()["tenants"]] == slices


def test_a_sweeps_jobs_get_a_slice_each_and_take_turns(lab):
    assert lab.sh("su student1 -c 'seq 8 | xargs -P 8 -n 1 train'").split() == ["10240"] * 8
    # Its launcher counts the cards first.
    lab.write("/run/launch", "import ctypes, os; ctypes.CDLL('libcuda.so.1').cuInit(0); os.system('seq 3 | xargs -P 3 -n 1 train hold')")
    lab.start_as("staff1", "python3 /run/launch")
    lab.eventually("three run", lambda: len(lab.status()["tenants"]) == 3)
    assert len({tenant["slices"][0]["card"] for tenant in lab.status()["tenants"]}) == 3


def looker(lab, prefix=""):
    line = f"setpriv --reuid staff1 --regid staff1 --init-groups env {prefix} look"
    process = lab.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def ask(*expressions):
        answers = []
        for expression in expressions:
            print(expression, file=process.stdin, flush=True)
            answers.append(int(lab.line_of(process)))
        return answers

    return ask, lambda: process.communicate(timeout=60)[1]


COUNTS = ["ask(nvml.nvmlDeviceGetCount_v2).value", "cuda.cuInit(0)", "ask(cuda.cuDeviceGetCount).value"]
CONTEXT = "cuda.cuCtxCreate_v2(c.byref(c.c_void_p()), 0, 0)"


def test_a_program_that_only_counts_books_nothing_and_is_told_of_cards_that_it_lacks(lab):
    ask, last_words = looker(lab)
    assert ask(*COUNTS, "cuda.cuDeviceGet(c.byref(c.c_int()), 0)") == [8, 0, 1, 0]
    assert not lab.status()["tenants"]
    assert ask(CONTEXT, COUNTS[0], "mib(0)") == [0, 1, 10240]
    assert last_words().count("the machine has 8 cards, and this program gets 1") == 1


def test_a_program_that_names_its_cards_finds_them_in_nvml_as_on_the_bare_machine(lab):
    ask, last_words = looker(lab, "CUDA_VISIBLE_DEVICES=5,4,-1,2")
    assert ask(*COUNTS) == [8, 0, 2] and not lab.status()["tenants"]
    *answers, of_another = ask(CONTEXT, COUNTS[0], "mib(5)", "mib(0)")
    assert answers == [0, 8, 10240] and of_another > 80_000
    assert [own["memory_used_bytes"] > 0 for own in lab.status()["tenants"][0]["slices"]] == [False, True]
    assert last_words() == "gpuslice: by this machine's settings, it will be ended after 7d; see `gpuslice me`\n"


def test_a_plain_program_grows_as_far_as_the_settings_allow(lab):
    take = "cuda.cuMemAlloc_v2(c.byref(c.c_void_p()), c.c_size_t({} << 30))".format
    ask, _ = looker(lab)
    assert ask(COUNTS[1], CONTEXT, take(60)) == [0, 0, 0]
    other, last_words = looker(lab)
    assert other(COUNTS[1], CONTEXT, take(30)) == [0, 0, 2]
    assert "it cannot grow, as user staff1 may hold 80 GiB" in last_words()


def test_nvidias_services_are_left_alone_and_a_users_namesake_is_not(lab):
    lab.sh("install /usr/bin/python3 /usr/bin/nv-hostengine && install -o staff1 /usr/bin/python3 /var/home/nv-hostengine")
    assert int(lab.sh("nv-hostengine /usr/bin/train")) > 80_000
    assert lab.sh("PYTHONHOME=/usr /var/home/nv-hostengine /usr/bin/train") == "10240"


def test_a_program_of_32_bits_prints_no_error(lab):
    listed = lab.attempt(f"{I386}/ld-linux.so.2 --library-path {I386} --list {I386}/libm.so.6")
    assert listed.stderr == "" and "i686/libgpuslice-auto.so" in listed.stdout
