from gateway.admission.ejection import Ejection


class Replica:
    def __init__(self):
        self.now = 100.0
        self.ejection = Ejection()
        self.compared = 0

    def fails(self, executions=1, batch=1, served_elsewhere=True):
        """Returns the seconds of the ejection that this leads to."""
        seconds = 0
        for _ in range(executions):
            sent_at, self.now = self.now, self.now + 0.01
            for comparison in filter(
                None, [self.ejection.failed(sent_at, self.now) for _ in range(batch)]
            ):
                self.compared += 1
                seconds += self.ejection.compared(comparison, served_elsewhere, self.now)
        return seconds


def test_it_takes_five_executions_in_a_row_however_large_their_batches():
    replica = Replica()
    assert not replica.fails(4, batch=16)
    replica.ejection.succeeded(replica.now)
    assert not replica.fails(4, batch=16)
    assert replica.fails() == 2


def test_the_time_doubles_with_each_failed_trial_up_to_a_limit_and_is_forgiven():
    replica, times = Replica(), []
    replica.fails(4)
    for _ in range(7):
        times.append(replica.fails())
        replica.now = replica.ejection.until
    assert times == [2, 4, 8, 16, 32, 60, 60]
    replica.ejection.succeeded(replica.now)
    replica.now += 100
    assert replica.fails(5) == 2


def test_a_success_ends_an_ejection():
    replica = Replica()
    replica.fails(5)
    replica.ejection.succeeded(replica.now)
    assert replica.ejection.until <= replica.now


def test_bad_input_ejects_nothing_and_runs_twice_about_once_a_second():
    replica = Replica()
    assert not replica.fails(1000, served_elsewhere=False)
    assert 1 <= replica.compared <= 14
