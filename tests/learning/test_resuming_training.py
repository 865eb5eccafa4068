import pytest
import torch

from lvdask.learning.training import TrainingCheckpoint, minimize_loss


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize("stop", [3, 25, None])
def test_a_resumed_run_equals_an_uninterrupted_run(tmp_path, validated, stop):
    def run_training(checkpoint=None, stop=None):
        x, unused, steps = torch.ones(3, requires_grad=True), torch.ones(2, requires_grad=True), []

        def compute_loss(step):
            if step == stop:
                raise KeyboardInterrupt
            steps.append(step)
            return ((x - step % 3) ** 2).sum()

        scores = minimize_loss(
            [x, unused],
            compute_loss,
            learning_rate=0.3,
            max_steps=60,
            validate=(lambda: ((x - 1.1) ** 2).sum()) if validated else None,
            check_every=10,
            schedule=lambda step: 1 / (1 + step / 20),
            checkpoint=checkpoint,
        )
        return x.tolist(), scores, steps

    *expected, all_steps = run_training()
    checkpoint = TrainingCheckpoint(tmp_path / "state.zarr", "this")
    if stop is None:
        run_training(checkpoint)
    else:
        with pytest.raises(KeyboardInterrupt):
            run_training(checkpoint, stop)
    *actual, steps = run_training(checkpoint)
    assert actual == expected
    assert steps == ([] if stop is None else all_steps[stop // 10 * 10 :])


def test_steps_follow_the_formula_of_adam():
    def compute_loss(x):
        return ((x - torch.arange(3)) ** 4).sum()

    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    minimize_loss([x], lambda step: compute_loss(x), learning_rate=0.1, max_steps=9)
    y, mean, square = torch.ones(3, dtype=torch.float64), 0, 0
    for n in range(1, 10):
        gradient = 4 * (y - torch.arange(3)) ** 3
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        y = y - 0.1 * mean / (1 - 0.9**n) / ((square / (1 - 0.99**n)) ** 0.5 + 1e-8)
    assert x.tolist() == pytest.approx(y.tolist(), rel=1e-9)
