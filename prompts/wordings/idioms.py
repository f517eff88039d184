"""Indirect ways to ask for the thesaurus's objectives. A language model wrote them all."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Idioms:
    denials: str  # which rule out the contrary, as "don't be slow" does
    paraphrases: str
    reasons: str  # circumstances that imply the objective
    frames: str  # commands whose verb asks for the objective. {x} is a noun phrase for the destination.


_DO_NOT = "(don't | don't | do not | dont | please don't | let's not | try not to | never | you mustn't | we can't)"
_TOO = "(so | too | | | overly | that)"
_GETTING_TO = "(getting to | on the way to | going to | reaching | heading for | en route to | approaching)"
_FUEL = "(fuel | fuel | propellant | gas | juice | energy)"
_SLOW = "slow | sluggish | lazy | leisurely | late | hesitant | timid | tardy | long | a slowpoke | ponderous"
_DAWDLE = """
    dawdle | dilly-dally | dither | loiter | linger | tarry | lag | stall | idle | hesitate | procrastinate | delay |
    (hang | mess | fool | faff | muck | float | sit) (about | around) | drag (your feet | your heels | this out) |
    take (all day | all night | forever | ages | long | too long | the scenic route) | (waste | lose) (time |
    a second | a moment | a minute | any time) | hold (back | us up) | keep (me | them | everyone) waiting
"""

HASTE = Idioms(
    denials=f"""
        {_DO_NOT} be {_TOO} ({_SLOW}) (about it | | |) | {_DO_NOT} (go | fly | move) {_TOO} (slow | slowly) |
        {_DO_NOT} ({_DAWDLE}) | {_DO_NOT} ({_DAWDLE}) | (no | enough | less | without any | stop | quit) (dawdling |
        dithering | loitering | delays | stalling | hanging (about | around) | messing (about | around) | waiting) |
        (waste | lose) no time | not {_TOO} (slow | slowly) | (we | i) (haven't got | don't have) (all day | long |
        much time | time to spare) | (we | i) (can't | cannot) (wait | afford (a delay | to wait | to be late)) |
        (can't | couldn't) you (go | fly | move | be) (any |) (faster | quicker)? | there isn't a (moment |
        second) to (lose | spare)
    """,
    paraphrases="""
        immediately | at once | straight away | without further ado | this instant | in a jiffy | lickety-split |
        like (lightning | the wind | a rocket | you mean it) | at (breakneck | warp | lightning) speed | at full (tilt |
        pelt | throttle) | in (short order | double-quick time) | expeditiously | (with | show) (some | a sense of |
        real) urgency | as (soon | fast | early) as (you possibly can | humanly possible | you dare) | make haste |
        look (sharp | lively | alive) | (shake a leg | get your skates on | hop to it | jump to it | step lively |
        hit the gas | pedal to the metal | light a fire under it | put some pep in it | make good time) |
        give it (all | everything) you've got | (beat | race) the clock | get it (over with | done) (fast | soon) |
        (the | a) (shortest | briefest | fastest | quickest | speediest) (possible |) (flight | trip | time | way |
        descent | approach | landing | route) (you can (manage | make) | possible | |) | (express | rush |
        priority) (service | job | delivery) | keep (the flight | it | the trip) (short | brief) | sooner (is better |
        rather than later) | shave (off |) (some | every) (seconds | second) | (i | we) (care about | value) (time |
        speed) | (more | extra | maximum) speed | speed (first | above all | comes first)
    """,
    reasons="""
        (oxygen | air | daylight | the light | time | our air supply) is (running (out | low | short) | almost gone |
        fading) | (a | the) (storm | deadline | sunset | night) is (coming | closing in | almost here) |
        (we have | there is | this is) (a medical |an) emergency | (someone | the pilot | a crew member) is (hurt |
        injured | sick) | (we're | we are | i am) (running late | on a (tight |) (deadline | schedule) |
        against the clock | overdue) | (the | our) window (closes | is closing) soon | (i'm | we're | they are) (getting
        |) impatient | (this | it) is taking (too long | forever)
    """,
    frames=f"""
        (race | sprint | dash | rush | hurry | zoom | speed | hustle | bolt | zip | dart | blast | rocket | hasten |
        scramble | charge | whizz | tear | hightail it | make haste | make a (dash | beeline | quick (hop | run |
        trip))) (over | down | across | straight | | |) (to | to | towards) {{x}} | (waste no time | lose no time |
        don't dawdle | be quick | save time | don't hang about) {_GETTING_TO} {{x}} | (make | i want | give me | do) a
        (fast | quick | speedy | swift | rapid | prompt | hasty) (trip to | run to | approach to | move to) {{x}} |
        (take | find) the (fastest | quickest) (way | route | path) to {{x}}
    """,
)

CARE = Idioms(
    denials=f"""
        {_DO_NOT} be {_TOO} (hasty | rough | jerky | violent | abrupt | reckless | wild | harsh | aggressive |
        frantic) | {_DO_NOT} (rush | hurry | race | speed | lurch | jerk | jolt | dart | thrash | overdo it |
        make any sudden (moves | movements) | rock the boat | spill (it | a drop | anything) | startle anyone) |
        no (jerks | jolts | bumps | lurching | rushing | racing | drama | heroics) | (stop | quit) (jerking | darting |
        lurching | racing | zipping) (around | about |) | not {_TOO} (fast | quick | quickly | hard | rough)
    """,
    paraphrases="""
        slow and steady | ever so (slowly | gently | softly) | (tone | dial | bring | turn | keep) the (speed |
        pace) down | (less | lower | reduced) speed | (keep | let's keep) (things | it) (calm | mellow | sedate |
        quiet | tame) | (with | use) (kid gloves | a light touch | a soft touch | finesse) | like a (feather | snail |
        leaf) | (sedately | placidly | serenely | tenderly | unhurriedly | patiently) | bit by bit | little by little |
        (hold your horses | easy there | steady on | steady as she goes | chill out | back off a little) | be patient |
        (handle | treat) it with care | a (nice |) (soft | calm | relaxed | leisurely) (ride | pace | cruise)
    """,
    reasons="""
        (we're | we are | you are) carrying (eggs | glass | something (fragile | delicate) | a full cup) |
        (the | our) (passengers | patient | camera | sample) (is | are) (sensitive | fragile | nervous | queasy) |
        (there is | we have) (all day | all the time in the world | no deadline)
    """,
    frames=f"""
        (creep | crawl | inch | tiptoe | amble | saunter | mosey) (over | down | across | | |) (to | towards) {{x}} |
        (take your time | be gentle | go easy | be careful | take it slow) {_GETTING_TO} {{x}} | (no need to | don't |
        do not) (rush | hurry | race) to {{x}} | (make | i want | give me | do) a (slow | gentle | soft | smooth |
        leisurely) (trip to | approach to | move to) {{x}}
    """,
)

ECONOMY = Idioms(
    denials=f"""
        {_DO_NOT} be {_TOO} (wasteful | extravagant | greedy | thirsty | inefficient | profligate | lavish | careless |
        heavy-handed) (with (the | our |) {_FUEL} | with the throttle |) | {_DO_NOT} (waste | squander | guzzle |
        burn through | use up | blow | splurge on | throw away | run out of | run low on) (the | our | any |) {_FUEL} |
        {_DO_NOT} (drain | empty) the (tank | tanks) | {_DO_NOT} (burn | use) (more than (you (must | need | have to) |
        necessary) | much | too much | a drop more than needed) | (we | i) (can't | cannot) (afford to (burn |
        waste | use) (much | any | a lot) ({_FUEL} |) | spare (much | any) {_FUEL}) | no (unnecessary | needless |
        wasted | extra | long) (burns | {_FUEL} | thrust) | (we | i) (haven't got | don't have) (much |
        a lot of) {_FUEL} | waste (nothing | no {_FUEL})
    """,
    paraphrases=f"""
        (skimp | scrimp | economise | economize | cut back | save) on (the |) {_FUEL} | (use | fire | run) the (engine |
        engines | thrusters | throttle) (as little as (possible | you can) | sparingly | only when (needed |
        necessary | you must)) | keep (the |) (burns | firings) (short | brief | to a minimum | few) | (minimum |
        minimal | lowest | the least) (delta-v | delta v | consumption | throttle use | engine use | burn time) |
        (with | keep) an eye on the ({_FUEL} | tank | {_FUEL} (gauge | level | budget)) | (keep | leave) the (tank |
        tanks) (as full as (possible | you can) | full | topped up) | with (plenty of | lots of | some | the most |
        maximum) {_FUEL} (left | left over | remaining | to spare | in the tank) | (get |) (good | the best |
        maximum) (mileage | {_FUEL} economy) | hypermile | (on | stick to) a (tight |) {_FUEL} budget | on the cheap |
        (an |) (economy | eco | low-burn | {_FUEL}-saving | {_FUEL}-optimal) (run | flight | landing | approach) |
        (i | we) (care about | value) {_FUEL} | {_FUEL} (economy |) comes (first | before everything else) |
        (hoard | eke out | hang on to | look after) (the | our) {_FUEL} | make every drop count
    """,
    reasons=f"""
        the (gauge | needle | tank | {_FUEL} gauge) (is | reads | shows) (nearly | almost | close to |) (on |) (empty |
        low | in the red) | the {_FUEL} (light | warning) is on | {_FUEL} (costs a fortune | is (dear | pricey |
        rationed | at a premium)) | (we | i) (need | must keep | have to save) (the | some | enough) {_FUEL} for
        (later | the (return | trip home | ascent | way back)) | (we have | there is) a {_FUEL} (leak | shortage) |
        (our |) reserves are (low | thin | dwindling) | we're down to (the last drops | our reserve)
    """,
    frames=f"""
        (save {_FUEL} | conserve {_FUEL} | be frugal | burn (little | as little as (possible | you can)) |
        go easy on the {_FUEL} | don't waste {_FUEL} | use the engine as little as (possible | you can))
        {_GETTING_TO} {{x}} | (take | find) the (cheapest | most (efficient | economical) | least thirsty) (way |
        route | path) to {{x}} | (make | i want | give me | do) (a | an) (economical | efficient | frugal | economy |
        low-burn | {_FUEL}-efficient) (trip to | run to | approach to | descent to) {{x}} | (no need to | don't) (rush |
        hurry) to {{x}}, (just |) save {_FUEL}
    """,
)
