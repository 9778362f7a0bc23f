"""Go on from the present weights, at a tenth of the learning rate."""

from stabilizer.records import Event, Health, Sample
from stabilizer.remedies.remedy import Remedy, answer_to


class SlowDown(Remedy):
    name = "slow_down"
    lowers_lr = True

    def on_alarm(self, alarm: Event, sample: Sample, health: Health, *, is_last_step: bool) -> Event | None:
        if is_last_step or sample.lr is None:
            return None
        report = self.context.recovery.limit_lr(alarm.step, lr=sample.lr / 10, warmup=1)
        return answer_to(alarm, "warning", report)
