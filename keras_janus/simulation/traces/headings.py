"""What a column's heading says of it."""

from keras_janus.datasets.tables import (
    vocabulary,
    words,
)
from keras_janus.simulation.traces.readings import rate_unit_in
from keras_janus.simulation.traces.times import time_unit_in

_TIME = vocabulary(
    "time times timestamp timestamps datetime elapsed t ts epoch unixtime clock utc "
    "zeit uhrzeit zeitstempel temps heure tiempo hora tempo tijd tid czas время 时间 時間 時刻 시간"
)
_DATE = vocabulary("date datum fecha дата 日期 日付")
_RATE = vocabulary(
    "rate bitrate datarate throughput goodput bandwidth capacity bw tput thpt thp "
    "datenrate durchsatz bandbreite débit debit velocidad скорость 速率 带宽"
)
UP = vocabulary("upload uplink upstream uploadspeed subida montant 上行")
SHORT_UP = vocabulary("ul up tx sent")
DOWN = vocabulary("download downlink downstream downloadspeed dl down bajada descendant 下行")
_DERIVED = vocabulary("avg average mean median min max peak std target total smoothed predicted")
OTHER = vocabulary(
    "ping rtt latency delay jitter response timeout zone loss error drop retransmit retr frame "
    "rsrp rsrq rssi snr sinr cqi mcs bler signal power lat latitude lon longitude km kmh mph hz "
    "bytes size packets count index idx sample seq id no n row unnamed"
)


def is_date_heading(heading: str) -> bool:
    return bool(_DATE.intersection(words(heading)))


def is_duration_heading(heading: str) -> bool:
    return bool({"duration", "dauer"}.intersection(words(heading)))


def rate_rank(heading: str) -> int:
    """0 unless the heading may be the uplink's rate, and higher the more plainly it says so."""
    found, unit = set(words(heading)), bool(rate_unit_in(heading))
    short_up = bool(found & SHORT_UP)
    if (found & DOWN and not (found & UP or short_up)) or (
        not unit and (found & (OTHER | _TIME) or time_unit_in(heading))
    ):
        return 0
    named = 3 if unit else 2 if found & _RATE else 1 if "speed" in found else 0
    up = bool(found & UP) or (short_up and (named > 0 or len(found) == 1))
    return (16 * up + 4 * named + (not found & _DERIVED)) if up or named else 0


def time_rank(heading: str) -> int:
    found = set(words(heading))
    if found & (OTHER - {"sample"} | UP | DOWN) or rate_unit_in(heading):
        return 0
    unit = bool(time_unit_in(heading))
    if is_duration_heading(heading):
        return 1
    if found & _TIME:
        return 5 + unit - ("end" in found)
    return 3 if found & (_DATE | {"start"}) else 2 if unit or "interval" in found else 0
