"""`check_function`, on losses for preferences and distillation as their authors write them."""

import torch
from torch.nn.functional import logsigmoid

from rlnn_conformance import check_function


def check(fn, spec, **options):
    return check_function(fn, spec, engine="torch", examples=6, select="*_match_oracle", **options)


def test_dpos_usual_names_are_matched_in_any_order():
    def dpo(*, ref_chosen_logps, policy_chosen_logps, reference_rejected_logps, rejected_logps):
        lead = policy_chosen_logps - ref_chosen_logps - (rejected_logps - reference_rejected_logps)
        return -logsigmoid(0.1 * lead).mean()

    assert check(dpo, "dpo_loss").ok


def test_a_dpo_loss_with_no_reference_fails():
    def dpo(chosen, rejected, ref_chosen, ref_rejected, beta=0.1):
        return -logsigmoid(beta * (chosen - rejected)).mean()

    report = check(dpo, "dpo_loss")
    assert not report.ok
    assert report.conventions == ()


def test_a_forward_kl_is_named_as_one():
    def distil(student_logits, teacher_logits):
        own, taught = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
        return (taught.exp() * torch.where(taught.isinf(), 0, taught - own)).sum(-1).mean()

    assert check(distil, "distillation_loss").conventions == ("forward_kl",)


def test_verls_penalty_on_length_is_named_and_fits_its_preset():
    def penalty(response_lengths, limit, buffer):
        return ((limit - buffer - response_lengths) / buffer).clamp(max=0)

    assert check(penalty, "overlong_penalty").conventions == ("uncapped",)
    assert check(penalty, "overlong_penalty", convention="verl").ok
