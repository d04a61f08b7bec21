from launcher.contract.facts import Memory
from launcher.host.system.linux import amdgpu

GIB = 2**30


def test_only_cards_with_memory_of_their_own_are_listed(tmp_path):
    for name, total, used in (("renderD128", GIB // 2, 0), ("renderD129", 24 * GIB, GIB), ("card1", 24 * GIB, GIB)):
        (device := tmp_path / name / "device").mkdir(parents=True)
        (device / "mem_info_vram_total").write_text(f"{total}\n")
        (device / "mem_info_vram_used").write_text(f"{used}\n")
    (tmp_path / "renderD130/device").mkdir(parents=True)  # another maker's

    assert amdgpu.memories(str(tmp_path)) == (Memory(24 * GIB, 23 * GIB),)
