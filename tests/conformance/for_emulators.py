"""The cases that an emulated backend runs: each test with its arguments."""

import torch
from masking import test_calls as masking

from conformance import catalog
from conformance import test_field_cases as field
from conformance import test_large_scores as large_scores

CASES = catalog.SMALL + catalog.STANDARD + catalog.PATTERNED

FIELD_CASES = [
    (field.test_rows_without_keys, 2, 3),
    (field.test_rows_without_keys, 0, 5),
    (field.test_tokens_before_the_first_offset,),
    (field.test_wrong_max_seqlen, 128),
    (field.test_huge_inputs, 1, 1, 64),
    (field.test_huge_inputs, 256, -1, 128),
    (field.test_huge_inputs_have_finite_gradients,),
    (field.test_scale_of_zero_or_below,),
    (field.test_strided_output_gradient, "transposed"),
    (field.test_strided_output_gradient, "sliced"),
    (field.test_strided_output_gradient, "expanded"),
    (field.test_misaligned_views, "offset"),
    (field.test_misaligned_views, "narrowed"),
    (field.test_recomputation_keeps_the_mask, "non-reentrant", 1.0),
]

PATTERNED_CALLS = [
    (masking.test_what_takes_no_part_gives_zeros,),
    (masking.test_empty_cells_are_skipped,),
    (masking.test_large_scores_have_the_gradients_of_a_bool_bias,),
    (masking.test_pages_before_the_chunk_may_be_gone,),
    *((masking.test_chunks_of_a_cache, name, n) for name in masking.CHUNKED_CACHES for n in (0, 2)),
]

LARGE_SCORES = [
    *((large_scores.test_equal_scores_share_the_gradient, *x) for x in large_scores.EQUAL_SCORES),
    (large_scores.test_equal_scores_of_inexact_products_share_the_gradient,),
    (large_scores.test_pieces_of_equal_scores_weigh_by_their_keys,),
    (large_scores.test_rows_hidden_by_a_finite_bias_have_eager_gradients, -1e9),
    (large_scores.test_rows_hidden_by_a_finite_bias_have_eager_gradients, torch.finfo().min),
    (large_scores.test_a_large_lse_of_more_keys_is_trusted,),
]
