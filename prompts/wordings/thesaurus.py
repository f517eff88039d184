"""Words that extend a task's few sample wordings. A language model wrote them all."""

from dataclasses import dataclass

from lunar_pilot.prompts.wordings.idioms import CARE, ECONOMY, HASTE, Idioms

# A wording that has one phrase of a group is also used with each of the others.
SYNONYMS = """
    go to, move to, head to, get to, travel to, proceed to, come to, head for, go over to, move over to, fly to,
    shift to, slide to, make your way to, be at, wait at, stay at, park at, stop at, take us to, bring it to, put it at,
    sit at;
    set, change, adjust, put, bring, take;
    hold, keep, maintain, stay at, remain at, settle at, stabilise at, sit at;
    raise, increase, lift, turn up, bump up, boost, push up, ramp up;
    lower, decrease, reduce, drop, turn down, cut, ease, ramp down;
    centre, center, middle, centre line, midpoint, origin;
    left of, to the left of, left from, on the left of;
    right of, to the right of, right from, on the right of;
    ground, floor, surface;
    start, begin, commence;
    stop, halt, cease;
    return, go back, come back, head back;
    home, base, the starting point;
    clockwise, cw;
    counterclockwise, anticlockwise, counter-clockwise, ccw;
    forward, forwards, ahead;
    backward, backwards, in reverse;
    minimise, minimize, keep down, limit;
    maximise, maximize, push up;
    precise, accurate, exact, tight;
    precisely, accurately, exactly, tightly;
    quiet, silent, hushed;
    quietly, silently, without noise;
    comfortable, cosy, pleasant;
    fill, top up, refill;
    drain, empty
"""


@dataclass(frozen=True)
class Concept:
    """A common meaning. It extends the one objective or setpoint whose name and wordings match `trigger` most often."""

    trigger: str  # a regular expression, matched at the start of a word
    wordings: str
    labels: str  # an objective's short forms, or a setpoint's names
    idioms: Idioms | None = None  # only an objective has them


_RESOURCE = "(fuel | fuel | propellant | gas | energy | power)"
_MOTION = "(moves | movements | motion | manoeuvres | approach | ride | response | descent | trip | flight)"

OBJECTIVE_CONCEPTS = (
    Concept(
        idioms=HASTE,
        trigger="quick|fast|hurr|rapid|brisk|speed|aggress|swift|urgent|sport|boost",
        labels="""quickly | fast | speed | in a hurry | rapidly | hurrying | rushing | so (fast | quickly) | quick""",
        wordings=f"""
            (very | really | more | |) (quickly | rapidly | swiftly | speedily | briskly | promptly | urgently |
            hastily | aggressively | sharply) | fast | faster | quicker | quick | asap | pronto | stat | double time |
            flat out | as (fast | quickly | soon | rapidly | quick) as (possible | you can | we can | it will go) |
            post-haste | at (top | full | maximum | high | max) speed | (full | top | maximum) speed (ahead |) |
            on the double | in (a hurry | a rush | a flash | record time | no time | minimum time | the (least |
            shortest) time (possible |)) | with (haste | urgency | all speed | no delay | no time to lose) |
            without (delay | wasting time | dawdling) | (hurry | rush | race | dash | sprint | hustle | zoom | speed |
            hasten | expedite) (up | it | there | along | |) | (be | make it | keep it) (quick | fast | snappy |
            speedy | swift | brisk | aggressive | rapid) (about it | |) | (step on | floor | gun | punch | move |
            leg) it | get (a move on | moving | going | cracking) | chop chop | (speed | hurry) (it | things |) up |
            (pick up | increase | up) the (pace | tempo) | go (fast | faster | all out) | (minimise | minimize | cut |
            save | reduce | optimise for) (the |) (travel | flight | total | |) time | (prioritise | prioritize |
            optimize for | go for | we need | i want | focus on) speed | put your foot down | (time | speed) (is |
            ) (of the essence | the priority | critical | everything | what matters | key) | time is (short | tight |
            running out) | (time | speed) matters (most | more |) | the clock is (ticking | running) | (we are | we're |
            i'm) (late | behind schedule | in a (hurry | rush) | (short of | out of | pressed for) time) | (you're |
            that's | this is |) too slow | (it's | this is) (urgent | an emergency) | every (second | minute) (counts |
            matters) | the sooner the better | (don't | do not) (dawdle | delay | linger | dally | hang (around |
            about) | waste (any |) time | be (so |) slow | take (forever | too long | ages | your time) | crawl |
            drag it out | keep (me | us) waiting) | (there's | we have |) no time to (lose | spare | waste) |
            stop (dawdling | stalling | wasting time | crawling) | (make | i want | give me | use | take) (a |
            the) (fast | quick | rapid | speedy | fastest | quickest | sharp) {_MOTION}
        """,
    ),
    Concept(
        idioms=CARE,
        trigger="gentl|slow|smooth|careful|soft|calm|cautious",
        labels="slowly | gently | slow | gentle | smoothly | carefully | so (slow | slowly) | being gentle",
        wordings=f"""
            (very | really | more | nice and | |) (gently | slowly | smoothly | carefully | softly | calmly |
            cautiously | gradually | delicately | steadily | gingerly | lazily | gracefully | leisurely) | slower |
            gentler | smoother | as (gently | slowly | smoothly | softly | carefully) as (possible | you can) |
            with (great |) (care | caution) | at a (slow | gentle | relaxed | leisurely | calm | low | moderate |
            reduced | snail's) (pace | speed) | (be | keep it | make it | stay | nice and) (gentle | slow | smooth |
            careful | soft | calm | steady | cautious | easy | relaxed | unhurried | delicate) (about it | | |) |
            (take it | take things | go) (easy | slow | slowly) | take (your | all the) time | (slow |
            calm) (it |) down | ease (off | up) | easy (does it | now) | relax | (creep | crawl | inch | glide) (there |
            along |) | (the cargo | the load | it) is (fragile | delicate) | (no | avoid | without (any |)) (sudden |
            jerky | abrupt | sharp | harsh | violent) {_MOTION} | (you're going | that's |) too fast | (there's |
            we're in |) no (rush | hurry) | without (rushing | hurrying | jerking | jolts) | (don't | do not) (jerk |
            jolt | spill anything | shake it) | we have (plenty of | lots of) time | (make | i want | give me |
            use) (a |) (gentle | slow | smooth | soft | careful | calm | gradual) {_MOTION} | keep (the |
            your) {_MOTION} (gentle | slow | smooth | soft | calm)
        """,
    ),
    Concept(
        idioms=ECONOMY,
        trigger="fuel|econom|eco\\b|efficien|thrift|frugal|energy|propellant|consum|cheap",
        labels="economically | efficiently | frugally | fuel economy | saving fuel | economy | efficiency | frugal",
        wordings=f"""
            (very | more | |) (economically | efficiently | frugally | thriftily | cheaply | sparingly) | in (eco |
            economy) mode | as (economically | efficiently | cheaply | frugally) as (possible | you can) | (economise |
            economize) | (save | conserve | preserve | spare | ration | sip | stretch | husband | watch | mind) (the |
            our | some | | ) {_RESOURCE} | (saving | conserving | sparing | preserving | rationing) {_RESOURCE} |
            (use | burn | spend | consume | using | burning) (less | minimal | little | the least | as little |
            the minimum of) {_RESOURCE} (as possible | as you can | | |) | (with | on) (minimal | minimum | the least |
            the lowest | the smallest | little) {_RESOURCE} (use | burn | cost | bill | consumption | |) | (go easy |
            be easy | go light | cut back | cut down) on (the |) ({_RESOURCE} | tank | throttle) | (minimise |
            minimize | reduce | limit | cut | lower | watch) (the | your |) ({_RESOURCE} (use | usage | burn |
            consumption |) | consumption | burn) | keep (the |) ({_RESOURCE} (use | burn | bill | consumption) |
            consumption) (low | down | to a minimum) | (be | stay | keep it | make it) (economical | efficient |
            frugal | thrifty | cheap | {_RESOURCE}-efficient) | be (careful | stingy | sparing | miserly |
            frugal) with (the |) {_RESOURCE} | make (the | our) {_RESOURCE} last | (prioritise | prioritize |
            optimise for | optimize for | focus on | go for) ({_RESOURCE} (economy | efficiency | savings |) |
            efficiency | economy) | (efficiency | economy | {_RESOURCE}) (is the priority | matters most | first) |
            {_RESOURCE} is (low | short | scarce | tight | precious | limited | running (low | out) | expensive) |
            (we are | we're) (low on | short of | running out of | nearly out of) {_RESOURCE} |
            we're (running |) on fumes | the (tank is | tanks are | battery is) (nearly | almost | close to) (empty |
            dry) | every drop counts | (we have | there's) (little | not much | hardly any) {_RESOURCE} (left |
            remaining |) | (keep | leave | hold back) (some | plenty of | enough | as much) {_RESOURCE} (in reserve |
            for later | in the tank | to spare) | (protect | keep | save) (our | the) reserves | (don't | do not |
            try not to) (waste | squander | guzzle | (burn | use) (too much | so much | much | all the |
            extra)) {_RESOURCE} | (without | stop | quit) (wasting | (burning | using) (too |) much) {_RESOURCE} |
            (make | take | use | find | i want) (a | the most) (economical | efficient | frugal | {_RESOURCE}-saving |
            low-consumption) ({_MOTION} | route | way)
        """,
    ),
)

SETPOINT_CONCEPTS = (
    Concept(
        trigger="height|altitude|climb|hover|descend|elevation",
        labels="height | altitude | elevation | vertical position | z",
        wordings="""
            (climb | ascend | rise | descend | drop | sink | fall | soar | dive | dip | lift off | level off) (back |
            straight | | |) (to | down to | up to) {} | (go | come | get | move | fly | head | pop | shoot | ease |
            work your way) (up | down) to {} | (take | bring | get | lift | lower | raise) (it | her | us | yourself |
            the (craft | aircraft | vehicle | machine | drone | helicopter | platform | load | camera)) (up |
            down |) to {} | (hover | fly | float | hang | cruise | level off |
            level out | hold | stay | settle) at {} | (hover | fly | float | stay | be | hold | keep it | i want you |
            we need it | sit | go |) {} (high | up | in the air | (above | off | over | from) the (ground | floor |
            surface | deck) | above ground | agl) | (up | down) to {} | (climb | descend | rise | go up | go down |
            gain height | lose height) (and (maintain | hold) | until you (reach | are at)) {} | (hang | float | stay |
            hover) in the air (at |) {} | {} (up | high) |
            (lower | raise | lift | elevate | hoist) (it | the (craft | drone | machine | robot | load) |) to {} |
            (make a | start a | begin your) (climb | descent) to {}
        """,
    ),
    Concept(
        trigger="position|lateral|sideways|horizontal",
        labels="position | x | horizontal position | lateral position | x position | coordinate | location | station",
        wordings="(go | move | slide | shift | travel | head) (sideways | across | laterally | along) to {}",
    ),
    Concept(
        trigger="speed|velocity|cruise|rpm",
        labels="speed | velocity | pace | cruising speed",
        wordings="""
            (accelerate | decelerate | speed up | slow down | slow | brake | spin up | throttle (up | back)) to {} |
            (cruise | drive | travel | run | go | move | roll | spin | proceed | continue) at {} | (do | go | drive) {}
        """,
    ),
    Concept(
        trigger="temperature|heat|cool|warm|thermostat",
        labels="temperature | temp | heat | thermostat",
        wordings="""
            (heat | warm | cool | chill | preheat) (it | things | everything |) (up | down | off | |) to {} |
            let it (cool | warm up | heat up | cool down) to {} | (heat | warm) (it |) until it (reaches | is at) {}
        """,
    ),
    Concept(
        trigger="angle|heading|rotat|bearing",
        labels="angle | heading | bearing | orientation",
        wordings="""(rotate | turn | swing | point | swivel | steer | slew) (it | round | around |
            |) to {} | (face | point at) {}""",
    ),
    Concept(
        trigger="level|fill|drain",
        labels="level | fill level | liquid level | water level",
        wordings="(fill | drain | top up | empty | pump) (it | the tank |) (up | down | |) (to | until it reaches) {}",
    ),
    Concept(
        trigger="pressur",
        labels="pressure",
        wordings="""(pressurise | pressurize | depressurise | vent | bleed | inflate |
            pump) (it |) (up | down | |) to {}""",
    ),
    Concept(
        trigger="flow|feed",
        labels="flow | flow rate | feed rate | throughput",
        wordings="(pump | deliver | feed | supply | dose) (it at | at |) {}",
    ),
)
