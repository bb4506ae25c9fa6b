import threading

from kombu import Connection


def connect(folder):
    options = {"folder": str(folder), "polling_interval": 0.01}
    return Connection(transport="controlplane.broker:Transport", transport_options=options)


def test_each_message_reaches_one_reader_whole_while_it_is_being_written(tmp_path):
    received, padding = [], "x" * 200_000

    def read():
        with connect(tmp_path) as connection, connection.SimpleQueue("q", no_ack=True) as queue:
            while (body := queue.get(timeout=60).payload) != "stop":
                received.append((body["number"], len(body["padding"])))

    readers = [threading.Thread(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    with connect(tmp_path) as connection, connection.SimpleQueue("q") as queue:
        for number in range(100):
            queue.put({"number": number, "padding": padding})
        for _ in readers:
            queue.put("stop")
    for reader in readers:
        reader.join()
    assert sorted(received) == [(number, 200_000) for number in range(100)]


def test_a_message_that_a_power_cut_emptied_is_passed_over(tmp_path):
    with connect(tmp_path) as connection, connection.SimpleQueue("q", no_ack=True) as queue:
        queue.put("whole")
        (tmp_path / "q" / "0.json").touch()
        assert queue.get(timeout=10).payload == "whole"
