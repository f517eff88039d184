"""The wordings of instructions on `arcade`. A language model wrote them all."""

from functools import cache
from itertools import product

from lunar_pilot.prompts.wordings.irrelevant import NOUNS, VERBS
from lunar_pilot.prompts.wordings.vocabulary import ObjectiveWordings, Vocabulary

_PAD = """(
    pad | pad | pad | one | one | site | platform | spot | landing (pad | site | spot | area | zone | strip | place) |
    (target | area | deck | base | helipad | runway | zone | strip | field | location | surface | option | clearing)
)"""
_LAND = """(
    land | land | touch down | set (it | her | us | the (lander | ship | craft) |) down | put (it | her | us |) down |
    come down | bring (it | her | us | the (lander | ship | craft)) (down | in) | settle | park | descend |
    make a landing | drop (it |) down | come in | finish | end up | get (us |) down
)"""
_ADJECTIVES = {
    "left": """left | left | leftmost | left-most | left-hand | lefthand | far left | west | western |
        westernmost | port side | westerly | port | westmost""",
    "middle": "middle | middle | centre | center | central | centermost | mid | inner",
    "right": """right | right | rightmost | right-most | right-hand | righthand | far right | east | eastern |
        easternmost | starboard | easterly | eastmost""",
    "widest": """wide | widest | big | biggest | large | largest | broad | broadest | huge |
        most spacious | wider | bigger | larger | roomy | roomiest | spacious | generous | giant | fat""",
    "narrowest": """narrow | narrowest | small | smallest | tiny | little | thin | tight | tightest |
        slim | smaller | narrower | tiniest | skinny | skinniest | thinnest | slimmest | cramped | mini""",
}
_LOCATIONS = {
    "left": """(on | to | over on | at) (the | your | our | the far) (left | left side | left-hand side) |
        (in | to | on) the west (side | end | |) | (furthest | farthest) (to the |) (left | west) | out west""",
    "middle": """(in | at | right in | in) the (very | |) (middle | centre | center) (of the map | | |) | in between |
        (midway | halfway | |) between the (others | other two | two outer pads | outer ones)""",
    "right": """(on | to | over on | at) (the | your | our | the far) (right | right side | right-hand side) |
        (in | to | on) the east (side | end | |) | (furthest | farthest) (to the |) (right | east) | out east""",
}
_DIRECTIONS = {
    "left": "left | left | west",
    "middle": "middle | centre | center | dead centre | dead center",
    "right": "right | right | east",
}
_OTHER_WORDINGS = {
    "left": f"the (first {_PAD} (from | on) the left | third {_PAD} from the right)",
    "middle": f"the second {_PAD} (from the (left | right) |)",
    "right": f"the (last {_PAD} on the right | third {_PAD} from the left | first {_PAD} from the right)",
    "widest": f"""(the {_PAD} with | whichever {_PAD} has) the most (room | space | width) |
        the (widest | biggest | largest)""",
    "narrowest": f"(the {_PAD} with | whichever {_PAD} has) the least (room | space) | the (narrowest | smallest)",
}
_MANNERS = {
    "quick": f"""
        quickly | hurry | {_LAND} (fast | quickly | as soon as possible | right away) |
        ((don't worry | i don't care | forget) about | never mind | ignore) (the |) (fuel | consumption)(, (hurry |
        go fast) |) | fuel (doesn't matter | is no object | isn't important | is not a concern)(, (time does |
        speed is | be quick) |) | (burn | use) (as much fuel as | whatever fuel | all the fuel) you (need | like),
        (just hurry | be fast)
    """,
    "thrifty": f"""
        save fuel | economically | {_LAND} (economically | efficiently | with (fuel to spare |
        as much fuel left as possible)) | (time | speed) (doesn't matter | isn't important | is not a concern),
        fuel (does | is) | ((there's | we're in |) no (rush | hurry) | take your time)(, (just |) save fuel | ,
        fuel is (tight | low) |)
    """,
}
_NOUN_FRAMES = f"""
    {_LAND} (on | on | at | onto) {{x}} | {_LAND} (on | at) {{x}} |
    (fly | steer | navigate | divert | descend | swing | cross | get us | take us | bring us | guide us |
    make your approach) (to | over to | down to | towards) {{x}} (and {_LAND} (there |) | | |) |
    (make | head | aim | shoot | try | set a course | line up) for {{x}} | (approach | reach | hit | aim at |
    get us onto) {{x}} | (our | the | your | today's) (destination | target | goal | objective | landing site)(: | is |
    = | will be) {{x}} | (you are | you're | we are) (cleared | go) (for | to land on | for landing on) {{x}} |
    (control | mission control | base | the commander) (wants us on | has given us | says | assigned |
    asked for) {{x}} | (the crew | the cargo | our habitat | the supply depot) is (waiting |) (at | near |
    beside) {{x}}(, so (land | go) there |) | (i | we) (want | need | would like) (to be | a landing | a touchdown |
    to arrive) on {{x}} | on (the | our | your) way to {{x}}
"""
_ASIDES = f"""
    (we have | there is | with) (enough | some | the) (fuel | time) (we have |) left | that's right | right now |
    {_LAND} | (eagle | lander | apollo | houston | mission control here) | the dust has cleared | of the three (pads |
    sites) | (play it safe | be brave | show me what you can do | for a challenge) | mind the (rocks | ridge) |
    report when down | with the (fuel | time) (we have | that is) (left |) | (it | that | that one) (looks |
    is) (safest | best | flat | easy | closest) | the (fuel | gauge | tank) is (fine | full)
"""
_IRRELEVANT = (
    f"({VERBS}) the (({' | '.join(_ADJECTIVES.values())}) ({NOUNS}) | ({NOUNS}) ({' | '.join(_LOCATIONS.values())}))",
    f"(the | my) ({NOUNS}) is ({' | '.join(_LOCATIONS.values())})",
    f"""{_LAND} (on | at | in | near) (the (({NOUNS}) | hill | crater | mountain | ridge | sun | sea) | saturn | earth |
        pluto | the (nearest | closest | best | other | highest | lowest | safest | same | next | red | blue | medium |
        fourth) {_PAD} | (a | any | some) {_PAD})""",
    f"{_LAND} (somewhere | anywhere | wherever you like | safely | here | there | upside down | backwards | now |)",
    """(look | lean | swipe | scroll | click | glance | shuffle | wave) (to the |) (left | right) |
        turn (left | right) (at | after | by) the (junction | corner | roundabout | bank) |
        (he | she | they | the train | the guests) (left | has left | just left) (early | the party | an hour ago |
        town) | (that is | that's | you are | it feels | you were) (not | quite | so |) right | (human | animal |
        civil) rights | (middle | central | western | eastern | left-wing | right-wing) (ages | class | heating |
        europe | politics | bank | films) | (the wind | the storm | my family) (comes | came) from the (east | west) |
        in the middle of (dinner | a call | nowhere)""",
    """(how much | is there any | what kind of | who pays for the | do we have enough) (fuel | propellant |
        gas) (is left | do we have | |)? | (fuel | gas | petrol) (is expensive these days | prices are rising |
        smells bad | station) | (vent | jettison | buy | sell | check | measure | drain | report) (the | some |
        all the) (fuel | propellant) | save (the (game | file | date | planet | rainforest) | my (work | seat |
        progress) | some (money | cake)) | (which | what) (pad | site | platform) is (the |) (widest | smallest |
        closest | best | on the left | safest)? | (why | when) did (you | we) (choose | land on | go to |
        miss) the (left | middle | right | wide | narrow) (pad | one)? | (mouse | knee | ink | sketch | lily |
        shoulder | touch | key) (pad | pads) | how (fast | high | far) are we (going |)?""",
    """(take off | lift off | launch | abort | abort the landing | return to (orbit | earth) | hover | hold position |
        climb | fly (in circles | upside down | away | around | home) | cut the engine | crash | hit the (ridge |
        hill) | go up) | (the eagle | the probe | the flight | armstrong | our plane) (has landed | landed (safely |
        late | on the moon)) | (extend | lower | open | deploy | check | turn on) the (legs | hatch | radar | ladder |
        dish | beacon | airlock)""",
)


def _build_pad_wordings(name: str) -> ObjectiveWordings:
    adjective = f"({_ADJECTIVES[name]})"
    wordings = [f"the {adjective} {_PAD}"] * 5 + [_OTHER_WORDINGS[name]]
    labels = f"the {adjective} (one | pad |) | {adjective}"
    if name in _LOCATIONS:
        location = f"({_LOCATIONS[name]})"
        wordings += [f"the {_PAD} (that is | that's | | | |) {location}"] * 2 + [f"{_LAND} {location}"] * 2
        travel = "(go | head | fly | steer | veer | swing | bear | move | aim | land)"
        wordings.append(f"{travel} (to the | for the | | ) ({_DIRECTIONS[name]}) (and {_LAND} (there |) |)")
        labels += f" | (the |) ({_DIRECTIONS[name]}) | {location}"
    return ObjectiveWordings(names=(name,), group="pad", wordings=tuple(wordings), labels=labels)


def _build_joint_wordings(size: str, side: str) -> ObjectiveWordings:
    adjective = f"({_ADJECTIVES[size]})"
    wording = (
        f"the {adjective} ({_PAD} ({_LOCATIONS[side]}) | {_PAD} ({_LOCATIONS[side]}) | ({_ADJECTIVES[side]}) {_PAD})"
    )
    return ObjectiveWordings(names=(size, side), group="pad", wordings=(wording,), labels=wording)


@cache
def get_arcade_vocabulary() -> Vocabulary:
    """Return wordings for each pad by its position or width, and for each manner."""
    manners = [
        ObjectiveWordings(names=(name,), group="manner", wordings=(_MANNERS[name],), labels=name, opposite=opposite)
        for name, opposite in (("quick", "thrifty"), ("thrifty", "quick"))
    ]
    joint_wordings = [_build_joint_wordings(*names) for names in product(("widest", "narrowest"), _LOCATIONS)]
    return Vocabulary(
        objectives=(*map(_build_pad_wordings, _ADJECTIVES), *joint_wordings, *manners),
        irrelevant=_IRRELEVANT,
        noun_frames=_NOUN_FRAMES,
        asides=_ASIDES,
    )
