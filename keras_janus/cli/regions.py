"""The option `--region [NAME=]L,T,R,B`."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from keras_janus.media.preprocessing import Region

RegionOption = Annotated[
    list[str] | None,
    typer.Option(
        "--region",
        metavar="[NAME=]L,T,R,B",
        help="Look only at this part: left, top, right and bottom, from 0 to 1. May be repeated.",
    ),
]


def parse_regions(texts: list[str] | None) -> dict[str, "Region"]:
    """In the order given. A region with no name is named by its place: "1", "2" and so on."""
    from keras_janus.media.preprocessing import check_region

    regions: dict[str, Region] = {}
    for place, text in enumerate(texts or (), 1):
        name, _, sides = text.rpartition("=")
        name = name.strip() or str(place)
        if name in regions:
            raise ValueError(
                f"Two regions are named {name!r:.100}. Received: --region {text!r:.100}"
            )
        try:
            regions[name] = check_region([float(side) for side in sides.split(",")])
        except ValueError:
            raise ValueError(
                "A region is [NAME=]LEFT,TOP,RIGHT,BOTTOM, as shares of the picture from 0 to 1, "
                "with left under right and top under bottom, such as plate=0,0,0.5,1. "
                f"Received: --region {text!r:.100}"
            ) from None
    return regions
