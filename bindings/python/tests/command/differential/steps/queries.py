"""Asks about addresses."""

from .. import buffers
from ..arguments import Answer, Struct, inside, one_of, with_note
from ..deck import step, step_for_each
from ..objects import constants
from ..program import NO_CONTEXT

ATTRIBUTES = constants(
    1,
    """CONTEXT MEMORY_TYPE DEVICE_POINTER HOST_POINTER P2P_TOKENS SYNC_MEMOPS BUFFER_ID IS_MANAGED
    DEVICE_ORDINAL IS_LEGACY_CUDA_IPC_CAPABLE RANGE_START_ADDR RANGE_SIZE MAPPED
    ALLOWED_HANDLE_TYPES IS_GPU_DIRECT_RDMA_CAPABLE ACCESS_FLAGS MEMPOOL_HANDLE MAPPING_SIZE
    MAPPING_BASE_ADDR MEMORY_BLOCK_ID IS_HW_DECOMPRESS_CAPABLE""",
)
del ATTRIBUTES["P2P_TOKENS"]  # It prepares the memory for a network card.

# Those that cuda.h allows in `cuPointerGetAttributes`.
IN_A_LIST = [each for each in ATTRIBUTES.values() if each.value <= 14 or each.value in (17, 21)]


def describer(p, buffer, offset, attribute):
    def first_with_this_id(value):
        pieces = [start for start, _ in buffers.pieces_of(buffer) if start <= offset] or [0]
        return p.buffer_ids.setdefault(value, f"id_of_{buffer + pieces[-1]}") if value else "null"

    describers = {
        "CONTEXT": one_of(buffer.context, *p.contexts),
        "DEVICE_POINTER": inside(buffer),
        "HOST_POINTER": inside(buffer),
        "BUFFER_ID": first_with_this_id,
        "RANGE_START_ADDR": inside(buffer),
        "MEMPOOL_HANDLE": one_of(buffer.pool, *p.default_pools, *p.created_pools),
        "MAPPING_BASE_ADDR": inside(buffer),
        "MEMORY_BLOCK_ID": lambda value: with_note("some" if value else "null", value),
    }
    if buffer.kind != "mapped":  # The driver chooses which buffers share a mapping.
        describers["MAPPING_SIZE"] = lambda value: with_note("some" if value else "0", value)
        describers["MAPPING_BASE_ADDR"] = lambda value: with_note(
            "not_above" if 0 < value <= buffer.value + offset else "other", value - buffer.value
        )
    return describers.get(attribute.name, str)


def ask_attribute(p, buffer, offset, attribute):
    answer = Answer(describer(p, buffer, offset, attribute))
    p.call("cuPointerGetAttribute", answer, attribute, buffer + offset)


def ask_attributes(p, buffer, offset, attributes):
    answers = [Answer(describer(p, buffer, offset, each)) for each in attributes]
    count = len(attributes)
    lists = Struct("i" * count, *attributes), Struct("Q" * count, *answers)
    p.call("cuPointerGetAttributes", count, *lists, buffer + offset)


def ask_range(p, buffer, offset):
    p.call("cuMemGetAddressRange_v2", Answer(inside(buffer)), Answer(), buffer + offset)


def any_offset(p, buffer):
    return p.random.choice([0, buffer.size - 1, p.random.randrange(buffer.size)])


@step_for_each({kind: kind for kind in buffers.MAKERS})
def ask_all_attributes(p, case):
    with buffers.scratch(p, case, buffers.any_size(p)) as buffer:
        offset = any_offset(p, buffer)
        for attribute in ATTRIBUTES.values():
            ask_attribute(p, buffer, offset, attribute)


@step(16)
def ask_some_attributes(p):
    if buffer := p.pick(p.buffers):
        for attribute in p.random.sample(list(ATTRIBUTES.values()), 3):
            ask_attribute(p, buffer, any_offset(p, buffer), attribute)


@step(8)
def ask_list_of_attributes(p):
    if buffer := p.pick(p.buffers):
        ask_attributes(p, buffer, any_offset(p, buffer), p.random.sample(IN_A_LIST, 2))


@step(8)
def ask_address_range(p):
    if buffer := p.pick(p.buffers):
        ask_range(p, buffer, any_offset(p, buffer))


@step(3)
def ask_with_no_context(p):
    if buffer := p.pick(p.buffers):
        with p.using(context=NO_CONTEXT):
            ask_attribute(p, buffer, 0, p.pick(ATTRIBUTES.values()))
            ask_range(p, buffer, 0)


@step(3)
def set_synchronous_copies(p):
    if buffer := p.pick(buffers.local_buffers(p)):
        attribute, value = ATTRIBUTES["SYNC_MEMOPS"], Struct("I", p.random.randrange(2))
        p.call("cuPointerSetAttribute", value, attribute, buffer + any_offset(p, buffer))
        ask_attribute(p, buffer, 0, attribute)


@step(2)
def ask_host_address(p):
    if buffer := p.pick(buffers.local_buffers(p)):
        p.call("cuMemHostGetDevicePointer_v2", Answer(inside(buffer)), buffer, 0)
        p.call("cuMemHostGetFlags", Answer(), buffer)


@step(2)
def ask_memory_size(p):
    free, total, of_device = (Answer(lambda _: "some") for _ in range(3))
    is_known = p.call("cuMemGetInfo_v2", free, total)
    is_known &= p.call("cuDeviceTotalMem_v2", of_device, p.device)
    p.observe(
        "free_within_total", free.value <= total.value == of_device.value if is_known else None
    )
