"""On a GPU, a large gathered product takes another kernel if its rows are in order."""

import torch

import turnout as tn


def test_many_rows_give_the_same_bits_in_order_and_out_of_it(device):
    slots, rows, columns = (50, 24, 64) if device == "cpu" else (40001, 1500, 2048)
    generator = torch.Generator(device).manual_seed(1)
    x = torch.randn(slots, 1, columns, generator=generator, device=device).bfloat16()
    stack = torch.randn(9, rows, columns, generator=generator, device=device).bfloat16()
    weight = tn.quantize(stack, "nvfp4")
    ids = torch.randint(1, 9, (slots,), generator=generator, device=device)
    in_order, order = ids.sort()
    for call in (
        lambda x, ids: tn.gather_mm(x, stack.mT, rhs_indices=ids),
        lambda x, ids: tn.gather_qmm(x, weight, rhs_indices=ids),
    ):
        assert torch.equal(call(x[order], in_order), call(x, ids)[order])
    last = tn.gather_mm(x[order], stack.mT, rhs_indices=in_order)[-1, 0].double()
    expected = stack[8].double() @ x[order[-1], 0].double()
    assert (last - expected).norm() <= 2**-8 * expected.norm()
