"""From LLVM IR to an object file for one platform and CPU."""

from typing import Any

from llvmlite import binding as llvm

from quickwood.runtime.builds import Build, Platform
from quickwood.runtime.pointers import TABLE_SYMBOL

# Numba calls some of C's functions through wrappers of its own, which an install does not have.
_C_NAMES = {"numba_ldexp": "ldexp", "numba_frexp": "frexp"}
_WINDOWS_NAMES = _C_NAMES | {"sched_yield": "SwitchToThread"}
WIDE_SYMBOL = "quickwood_has_wide_vectors"  # Kernels call it, and each build gives its answer.

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _passes(machine: Any, level: int) -> tuple[Any, Any]:
    options = llvm.create_pipeline_tuning_options(speed_level=level)
    # Kernels say where they want vectors, so only whole loops are vectorised for them.
    options.loop_vectorization, options.slp_vectorization = level > 0, False
    builder = llvm.create_pass_builder(machine, options)
    return builder.getModulePassManager(), builder


def _optimise(module: Any, machine: Any) -> None:
    """As Numba does: inline and tidy the loops first, without which many are not vectorised."""
    passes, builder = _passes(machine, 0)
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_jump_threading_pass()
    passes.run(module, builder)
    passes, builder = _passes(machine, 3)
    passes.run(module, builder)


def object_code(bitcode: bytes, symbol: str, platform: Platform, build: Build) -> bytes:
    """Only `symbol` and the gateway's table are exported."""
    is_wide = "AVX512F" in build.needs
    # Separate loads beat gather instructions on AMD's CPUs, and on Intel's with a security fix.
    features = "+prefer-no-gather,+prefer-no-scatter" if is_wide else ""
    machine = llvm.Target.from_triple(platform.triple).create_target_machine(
        cpu=build.cpu, features=features, opt=3, reloc="pic", codemodel="default"
    )
    context = llvm.create_context()
    module = llvm.parse_bitcode(bitcode, context)
    answer = f"define linkonce_odr i1 @{WIDE_SYMBOL}() alwaysinline {{ ret i1 {is_wide:d} }}"
    module.link_in(llvm.parse_assembly(answer, context))
    module.triple, module.data_layout = platform.triple, str(machine.target_data)
    _optimise(module, machine)
    is_windows = platform.suffix == ".dll"
    for value in (*module.functions, *module.global_variables):
        if value.is_declaration:
            value.name = (_WINDOWS_NAMES if is_windows else _C_NAMES).get(value.name, value.name)
        elif value.name not in (symbol, TABLE_SYMBOL):
            value.linkage = "internal"
        else:
            value.linkage = "external"
            if is_windows:
                value.storage_class = "dllexport"
    return machine.emit_object(module)
