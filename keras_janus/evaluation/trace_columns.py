"""A table's headings, and which of its columns hold the time and the uplink's rate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from keras_janus.datasets.tables import (
    TOP_ROWS,
    Row,
    describe,
    is_heading,
    is_missing,
    is_none,
    is_number,
    named_column,
    split_unit,
    vocabulary,
    words,
)
from keras_janus.evaluation.trace_units import (
    has_date,
    is_date,
    is_stamp,
    rate_unit_in,
    time_unit_in,
)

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


@dataclass(frozen=True)
class Table:
    """`headings` are as written. `notes` add what stands under each, such as its unit."""

    headings: list[str]
    notes: list[str]
    body: list[Row]
    width: int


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


def is_value(cell: str) -> bool:
    number, unit = split_unit(cell)
    if is_number(number):
        return not unit or bool(rate_unit_in(unit) or time_unit_in(unit))
    return is_stamp(cell) and cell[0].isdigit()


def find_table(
    rows: list[Row], options: Sequence[str | None], spaced: bool, warnings: list[str]
) -> Table:
    """Tells the headings and the samples from the titles and notes above them."""
    top = rows[:TOP_ROWS]
    values = [0 if row.comment else sum(map(is_value, row.cells)) for row in top]
    if not any(values):
        raise ValueError("it holds no rows of numbers")
    # Notes such as "Samples,40" come before a heading of rates, or have fewer values than a sample.
    headed = (
        i
        for i, row in enumerate(top[:10])
        if not values[i] and not row.comment and any(map(rate_rank, row.cells))
    )
    start = next((i for i in headed if any(values[i:])), 0)
    enough = 2 if max(values[start:]) > 1 else 1
    sample = next(i for i in range(start, len(top)) if values[i] >= enough)
    width = max(len(row.cells) for row in top[sample:-1] or top[-1:] if not row.comment)

    def merit(index: int) -> tuple[bool, int, bool, bool, int]:
        cells = _headings(top[index], width)
        times = {i for i, cell in enumerate(cells) if time_rank(cell)}
        rates = {i for i, cell in enumerate(cells) if rate_rank(cell)}
        known = min(bool(times) + bool(rates), len(times | rates))
        named = any(is_heading(cell, option) for cell in cells for option in options)
        return named, known, len(cells) >= width, not _is_units(top[index]), index

    fitting = [i for i in range(sample) if _may_be_header(top[i], values[i], width, spaced)]
    if not fitting:
        warnings += [
            f"Line {top[i].line} is not a sample, and is left out."
            for i in range(sample)
            if values[i]
        ]
        return Table([], [""] * width, [r for r in rows[sample:] if not r.comment], width)
    header = max(fitting, key=merit)
    first = next(i for i in range(header + 1, sample + 1) if values[i])
    headings = _headings(top[header], width)
    width = max(width, len(headings))
    under = [_headings(row, width) for row in top[header + 1 : first] if not row.comment]
    groups = _groups(top[header - 1], width) if header else []
    notes = [
        " ".join("".join(cells[i : i + 1]) for cells in (*under, headings, groups))
        for i in range(width)
    ]
    repeats = [row.cells for row in top[:first]]
    body = [row for row in rows[first:] if not row.comment and row.cells not in repeats]
    return Table(headings, notes, body, width)


def choose_columns(
    table: Table, time_option: str | None, rate_option: str | None
) -> tuple[int | None, int]:
    """The columns of the time, if there is one, and of the rate."""
    time = None
    if time_option is not None and not is_none(time_option):
        time = named_column("--time-column", time_option, table.headings, table.width)
    if rate_option is None:
        rate = _headed_rate(table, time)
    else:
        rate = named_column("--rate-column", rate_option, table.headings, table.width)
    if time_option is None:
        days = [i for i, cell in enumerate(table.body[0].cells) if is_date(cell)]
        time = _best(table, time_rank, [rate, *days], "the time", "--time-column")
    if time == rate and rate is not None:
        raise ValueError("--time-column and --rate-column name the same column")
    wants_time = time is None and time_option is None
    if rate is None or wants_time:
        return _by_position(table, time, rate, wants_time)
    return time, rate


def _headed_rate(table: Table, time: int | None) -> int | None:
    rate = _best(table, rate_rank, [time], "the uplink's rate", "--rate-column")
    if rate is not None and "rx" in words(table.notes[rate]):
        raise ValueError(
            f"column {describe(table.headings, [rate])} is the uplink only if the server logged "
            "it. If so, name it with --rate-column"
        )
    down = [i for i, note in enumerate(table.notes) if DOWN.intersection(words(note))]
    if rate is None and down:
        raise ValueError(
            f"it has no uplink, only the downlink in column {describe(table.headings, down)}. "
            "To use that, name it with --rate-column"
        )
    return rate


def _best(
    table: Table, rank: Callable[[str], int], taken: Sequence[int | None], what: str, flag: str
) -> int | None:
    """The column whose heading ranks highest, if any ranks. A tie is refused."""
    ranks = [0 if i in taken else rank(note) for i, note in enumerate(table.notes)]
    highest = max(ranks)
    best = [i for i, value in enumerate(ranks) if value == highest > 0]
    if len(best) > 1:
        raise ValueError(
            f"any of the columns {describe(table.headings, best)} may be {what}. "
            f"Say which with {flag}"
        )
    return best[0] if best else None


def _by_position(
    table: Table, time: int | None, rate: int | None, wants_time: bool
) -> tuple[int | None, int]:
    """Columns without headings must leave no choice: a rate, after at most a time."""
    headings, top = table.headings, table.body[:TOP_ROWS]
    spare = [
        i
        for i, note in enumerate(table.notes)
        if i not in (time, rate)
        and not (OTHER | DOWN).intersection(words(note))
        and not (rate_rank(note) or time_rank(note))
        and not (i == 0 and headings[:1] == [""])  # The index that pandas and R write.
        and 2 * sum(is_value(row.cell(i)) for row in top) >= len(top)
    ]
    wanted = {"time": "--time-column (or `none`)"} if wants_time else {}
    if rate is None:
        wanted["rate"] = "--rate-column"
    if len(spare) > len(wanted) or (spare and headings):
        cause = "no heading says" if headings else "it has no headings to say"
        raise ValueError(
            f"{cause} which column of {describe(headings, spare)} holds the "
            f"{' and '.join(wanted)}. Say so with {' and '.join(wanted.values())}"
        )
    if rate is None:
        if not spare:
            raise ValueError(
                f"it has no column of rates among {describe(headings, range(table.width))}. "
                "Name one with --rate-column"
            )
        first_unit = split_unit(top[0].cell(spare[0]))[1]
        rate = spare.pop(0 if rate_unit_in(first_unit) else -1)
    return spare[0] if spare else time, rate


def _may_be_header(row: Row, values: int, width: int, spaced: bool) -> bool:
    cells = _headings(row, width)
    known = any(time_rank(cell) or rate_rank(cell) for cell in cells)
    if values or any(has_date(cell) and not rate_rank(cell) for cell in cells):
        return False
    if row.comment or spaced:  # Any title has several words.
        return len(cells) == width and (known or not row.comment)
    return len(cells) >= width or (known and len(cells) > 1)


def _headings(row: Row, width: int) -> list[str]:
    cells = [row.cells[0].lstrip("# "), *row.cells[1:]]
    if len(cells) <= width:
        return cells
    # Split at spaces, "# Time (s) Rate (kbps)" has more words than the table has columns.
    joined: list[str] = []
    for cell in cells[row.comment and not cells[0] :]:
        if joined and cell.startswith(("(", "[")):
            joined[-1] += f" {cell}"
        else:
            joined.append(cell)
    return joined


def _is_units(row: Row) -> bool:
    return all(
        is_missing(cell)
        or cell[0] in "(["
        or rate_unit_in(cell) == cell
        or (len(words(cell)) == 1 and time_unit_in(cell))
        for cell in row.cells
    )


def _groups(row: Row, width: int) -> list[str]:
    """`Download` and `Upload` over the headings. A merged cell is saved in its first column."""
    found = set(words(" ".join(row.cells)))
    if len(row.cells) < 2 or not (found & DOWN and found & (UP | SHORT_UP)):
        return []
    groups = [row.cell(0)]
    for column in range(1, width):
        groups.append(row.cell(column) or groups[-1])
    return groups
