"""Sentence frames that suit any task. A language model wrote them all.

In a frame, {x} is any wording. {new} and {old} are the commands that the sentence asks for and retracts, and {n} and
{o} are their short forms. Other parts of the sentence may be inserted at `~`.
"""

REQUEST_PREFIXES = """
    please | (can | could | would | will) you (please | just | kindly | now | ) | (i | we) (want | need |
    would like) you to | i'd like (you | us) to | let's | let us | (you | we) (should | must | need to | have to |
    ought to | had better) | (now | just | kindly | simply) | (try | be sure | remember | make sure) to | go ahead and |
    time to | try and | (would | do) you mind if we | is it possible to | i (suggest | propose | think) (we |
    you) (should | ) | (your | the) (job | task | mission | plan | order | goal) is to | (from now on | for now |
    this time | next), | (i'm asking | i am telling | i'm ordering) you to | why don't (you | we) | it would be (great |
    good | best) to | see if you can | (control | the boss | the captain | the operator | the team) (wants us to |
    says to | asks you to) | don't forget to | we're going to | you are cleared to | how about (we | you) | shall we |
    be so kind as to
"""
REQUEST_SUFFIXES = """
    please | thanks | thank you | now | right now | if you (can | could | would | please | don't mind) | for me |
    okay? | will you? | for (now | the moment | the next part | this run | the test | the demo) | from now on |
    this time | today | if (possible | that's okay) | when you can | cheers | over | and (stay | remain | wait | hold |
    stop) there | and keep it (there | that way) | would be (great | good | perfect | nice) | (for |
    during) the (inspection | survey | delivery | shot | batch) | that's an order | as (agreed | planned)
"""
ASIDES = """
    ok | okay | okay then | alright | all right | right | right then | so | well | hey | hi | hello | listen | look |
    yes | good (morning | evening | work | job) | attention | (roger | copy) (that | ) | good luck | you know what |
    come on | (new | updated | latest) (orders | instructions | plan | target | command) | this is (the tower |
    control | base) | (pilot | captain | computer | robot | controller | buddy | operator | autopilot | assistant) |
    do you (copy | read) | (unit | number | vehicle | station | mission | test | step | team) {count} | (battery |
    signal) is at {count}% | (everything | the weather | the view | the data) (looks | is) (good | fine | great |
    lovely) | all systems are go | (the crew | the customer | my colleague | the engineer | everyone) is (waiting |
    watching | ready | counting on you) | (we | i) (need | want | have) to (take | get | collect |
    check) (a measurement | some samples | a reading | photos) | (there's | we have) (an obstacle | a problem |
    a visitor | some cargo | a passenger | a delivery | an inspection) | (sorry | excuse me | actually | wait | no |
    hmm | um | oh) | change of (plan | plans) | i('ve | have | ) changed my mind | on second (thought | thoughts) |
    (scratch | cancel | forget) that | correction | no (problem | worries) | don't worry
"""
JOINERS = (
    "{x}, {y} | {x} and {y} | {x}, and {y} | {x}. {y} | {x}(; | : | ! | -) {y} | {x}, (but | so | then | also) {y}"
)

_PLAIN_NOUN_FRAMES = """
    (go | head | move | get | proceed | switch | come | travel | return | make your way) (to | over to | towards) {x} |
    (use | take | choose | pick | select | try | go for | go with | aim for | target | give me | make it) {x} |
    (i | we) (want | need | prefer | would like | choose) {x} | (how | what) about {x} |
    {x} (it is | will do | is (the target | our goal | best | the one | where we want to be | my choice) |
    (looks | seems | sounds) (good | best | fine | safe | safest | ideal | promising)(, (let's | so) (use | take) (it |
    that) | |))
"""
# Many verbs, so that the reader learns that the verb of a request is not what gives its meaning.
_MOTION_VERBS = """
    plant | plonk | stick | slam | ease | nestle | perch | rest | lay | place | position | sneak | slide | glide |
    drift | coast | swoop | dip | sink | lower | haul | ferry | deliver | carry | send | shift | nudge | work | wiggle |
    thread | squeeze | tuck | dock | berth | moor | anchor | point | route | vector | direct | pilot | sail | roll |
    hop | jump | pop | throw | toss | slot | guide | walk | pull | push | lift | settle | plunk | shuffle | scoot |
    edge | transfer | relocate
"""
_MOVED_THINGS = (
    "it | it | us | her | yourself | this thing | the (machine | vehicle | legs | load | craft | bird) | | |"
)
_REQUESTERS = """
    i | we | they | (the | our) (scientists | engineers | customer | crew | manager | planners | doctor | client | team)
"""
NOUN_FRAMES = f"""
    ({_MOTION_VERBS}) ({_MOVED_THINGS}) (on | onto | to | at | into | down on | over to | towards) {{x}} |
    ({_MOTION_VERBS}) ({_MOVED_THINGS}) (on | onto | to | at) {{x}} | ({_REQUESTERS}) (asked for | requested | picked |
    recommend | suggest | have chosen | would prefer | decided on | voted for | fancy | expect us at |
    want to see) {{x}} | ({_PLAIN_NOUN_FRAMES}) | ({_PLAIN_NOUN_FRAMES}) | ({_PLAIN_NOUN_FRAMES})
"""
ADVERB_FRAMES = """
    (go | move | run | operate | work | proceed | fly | drive | continue | carry on | do it | get there | do that) {x} |
    (handle | run | do | take | finish | make) (it | things | this | everything | your moves) {x} |
    (i | we) (want | need) (it | this) done {x}
"""
NAME_FRAMES = """
    {x} | {x} (mode | setting | profile | style) | (switch | change | go) to {x} (mode |) | (be | stay | keep it) {x} |
    (use | enable | activate | select | engage) (the |) {x} (mode | setting | profile) | (mode | objective)(: | =) {x} |
    make it {x} | (be | make it) (more | a bit more | very | as) {x}
"""
SETPOINT_NAME_FRAMES = """
    (set | change | adjust | bring | take | move | put | get | switch | update | raise | lower) (the | your | our |
    its |) {name} (to | at) {} | (increase | decrease | reduce | drop | turn up | turn down) (the |
    your |) {name} to {} | (hold | keep | maintain | regulate | stabilise | stabilize) (the | your | our |) {name} (at |
    steady at | to) {} | (hold | keep | maintain | reach | target | use | give me | aim for | go to | settle at |
    i want | we need | get to) ((a | the) {name} of {} | {} (of |) {name} | {name} {}) | {name} {} | {name}(: | = | to |
    of | at) {} | {} {name} | (the | your | our) (new | target | desired | next |) {name} (should be | must be |
    needs to be | is to be | will be) {} | (new | target | desired | commanded | reference) {name}(: | is | = |) {} |
    {name} (setpoint | target)(: | is |) {} | (can | could | may) (i | we) (get | have) ((a | the) {name} of {} |
    {} (of |) {name} | {name} {}) | (stand by | wait | line up | hang | park | work | stay | be | stop | meet me |
    place yourself) at {name} {} | make (the | your | our) {name} {} | (i | we) (want | need | would like) (the |
    your) {name} (at | to be) {}
"""
# For a setpoint that its unit identifies.
_PLAIN_UNIT_FRAMES = """
    {} | (go | get | come | move | change | switch) (up | down | back | over |) to {} | (make it | try | give me) {} |
    (set | take | bring | put | turn | get | crank | dial) (it | her | us | that | things) (up | down | back |) to {} |
    (hold | keep | maintain | run | leave) (it | her | us | things |) (steady |) at {} | (hold | maintain | reach) {} |
    (stay | settle | sit | remain | stop | level off | stabilise | operate) at {} | (aim | go | head) for {} |
    (i | we) (want | need | would like) (it at | you at | to be at |) {} | (new |) (target | setpoint)(: | is |) {} |
    (scoot | hop | nudge it | edge | shuffle | skip | step | relocate | reposition | swing | pull | push | send it |
    transfer | advance | continue | return | work | navigate | steer | guide it | carry it | drive it | ramp) (over |
    across | | |) to {} | (stand by | wait | line up | hang | park | rest | loiter | place it | position yourself |
    station yourself | take up a spot | keep the (machine | unit | robot | system | payload | camera)) (at |) {} |
    (can | could) (i | we) (get | have) {} | (your | the) (new | next) (spot | place | mark | goal | value) is {}
"""
SETPOINT_UNIT_FRAMES = f"""
    ({_MOTION_VERBS}) ({_MOVED_THINGS}) (to | at | over to | up to | down to) {{}} | ({_REQUESTERS}) (asked for | need |
    requested | would prefer | recommend) {{}} | {" | ".join([f"({_PLAIN_UNIT_FRAMES})"] * 5)}
"""
NUMBER_FRAMES = "{} | (about | around | roughly | exactly | precisely | approximately | just | a steady | say) {}"

CORRECTION_MARKERS = """
    no | no no | no, wait | wait | wait, no | sorry | sorry, no | (sorry, | no, | oops, | er, |) i (mean | meant) |
    oops | (no, | well, | wait, |) actually(, no |) | correction | or rather | rather | (scratch | strike | cancel |
    forget | ignore | belay | disregard | scrap | undo) that | never mind (that |) | on (second thought |
    second thoughts | reflection) | (no, | actually, | sorry, |) (make | change) (that | it) (to |) | my (mistake |
    bad | error) | (hold | hang) on | (uh | um | er | erm | hmm | ah | oh)(, no | , sorry | , wait |) | nope | nah |
    (that's | that was) (wrong | a mistake) | i (misspoke | take that back | was wrong | changed my mind) |
    change of plan | (better | better yet | even better) | (sorry, | no, | oops, |) (that should be | wrong one |
    it should be | typo) | apologies | pardon me | let me correct that | (come to think of it | thinking about it |
    now that i think about it) | (no, | but) (instead | now) | negative
"""
CORRECTION_FRAMES = f"""
    {{old}}~(, | . | ... | - | ! | ;) ({CORRECTION_MARKERS})(, | : | . | ! |) ({{new}} | {{n}}) (instead | | | |) |
    {{old}}~(, | . | ...) ({CORRECTION_MARKERS})(, | : |) {{n}} (is (better | enough | fine | correct) | | | | |) |
    ({{old}} | {{o}})(, | . | ...) ({CORRECTION_MARKERS})(, | : |) ({{new}} | {{n}})
"""
REPLACEMENT_FRAMES = """
    (i | we | they) (said | asked for | wanted | told you | chose | planned on) {o} (earlier | before | at first | |)
    (, but | . | ; | , however) (now |) ({new} | (i | we) (want | need | mean) {n} | make it {n}) |
    (originally | earlier | before | previously | at first) (it was | we wanted | the plan was | i said) {o}(, | . | ,
    but) (now |) ({new} | it's {n} | it is {n}) | (we were | i was | you were) (going | about | planning |
    told) to {old} (, but | . | ;) (now | let's |) {new} (instead |) | (cancel | abort | abandon | drop | disregard |
    ignore | forget) (the order | the plan | the request | my (last | previous | earlier) (message | instruction |
    command) | what i said) (to {old} | about {o} | for {o})(, | . | ; | and) {new} | (i was wrong |
    i made a mistake) (about | when i said) {o}, {new} | (change | switch | move | go | shift | divert | redirect |
    update) (it | the target | the goal | over | | ) from {o} to {n} | (you're | we are | it is | it's) (at | on |
    set to | heading for) {o} (now | at the moment |)(, | . | ;) {new} | (replace | swap) {o} (with | for) {n}
"""
NEGATIONS = """
    (don't | do not | dont | never | please don't | let's not | try not to | (you | we) (mustn't | must not |
    shouldn't | should not | can't | cannot)) {old} | (no need to | there's no need to | (i | we) (don't |
    do not) want (you |) to | (you | we) don't (have | need) to | under no circumstances | whatever you do, don't |
    don't try to | no reason to) {old} | (not | no | never | definitely not | certainly not | anything but | no more |
    anything except) {o} | (avoid | skip | forget | forget about | ignore | cancel | abandon | never mind | rule out |
    stay away from | stay off | leave | keep (away from | clear of | off) | steer clear of | stop | quit |
    i don't want | we can't use | don't bother with) {o}
"""
OBJECTIONS = """
    {o} (is | looks | seems | would be) (no good | wrong | out | not (possible | allowed | an option | safe |
    available | needed) | a bad idea | off limits | unsafe | too (risky | dangerous | much | far | hard | high | low) |
    cancelled | unavailable) | {o} (won't | doesn't | will not) (work | do)
"""
CONTRAST_FRAMES = f"""
    ({NEGATIONS})(, | . | ; | - | , but | , just | and) {{new}} (instead | | |) |
    ({NEGATIONS})(, | . | ; | , but) ({{new}} | {{n}}) | {{new}}~(, | . | ; | , and | , but | and) ({NEGATIONS}) |
    {{new}}(, | , and | |) (not | not | instead of | rather than | as opposed to | in place of) {{o}} |
    (instead of | rather than) ({{o}} | {{old}} | {{olding}}), {{new}} | (stop | quit) {{olding}}(, | and | .) {{new}} |
    (not | no, not) {{o}}(, | but | , but | . | ; | , but rather) {{new}} |
    ({OBJECTIONS})(, | . | ; | , so) {{new}} | {{new}}(, | . | , because | since | ;) ({OBJECTIONS})
"""
NAMED_REVISION_FRAMES = """
    (change | move | take | bring | raise | lower | adjust | increase | reduce) (the |
    your |) {name} from {old} to {n} | (the |) {name} (was | is | used to be) {old}(, | . | , but) (now |) (make it |
    i want | we need | go to | set it to) {n} | (i | we) (asked for | said | want | need) ({n} {name} | {name} {n} |
    a {name} of {n})(, | and |) not {old} | (the |) {name} (should be | must be | is) ({n}, not {old} |
    not {old} but {n}) | not {old}(, | but) {n} {name}
"""
SHORT_FRAMES = """
    {n}(, | and |) not {o} | not {o}(, | but | .) {n} | i (said | want | meant | asked for) {n}, not {o} |
    (i | we)('d | would |) prefer {n} (to | over) {o} | {n} (rather than | instead of | is better than) {o} |
    it's {n} (i want | we need |), not {o}
"""
DOUBLE_NEGATION_FRAMES = """
    neither {o} nor {p} | (not | avoid | skip | anything but | anywhere except | stay away from) {o} (or | and |
    nor) {p} | (not | avoid) {o}(, | and | , and) (not | avoid) {p} | (don't | do not | never) {old} (or | ,
    and not) {p} | {o} and {p} are (both |) (out | no good | closed | unavailable)
"""
ALTERNATIVE_FRAMES = "(either | |) {x} or {p} (, you choose | , whichever | | |) | (both |) {x} and {p}"
CHOICE_FRAMES = "{x} or {y} | between {x} and {y} | {x} and then {y}"

RELATIVE_FRAMES = """
    (go | move | come | shift | get) (up | down | left | right | back | forward | over) (by | another | a further) {} |
    (go | move | make it | be | fly | run | get | set it |) {} (more | less | higher | lower | further | farther |
    faster | slower | warmer | cooler | closer | extra) (than (now | that | before) | | |) | (add | subtract |
    take off) {} (more |) | (increase | decrease | raise | lower | reduce | change | adjust | drop) (it | the {name} |
    your {name} | {name} |) by {} | (go | move | come) (up | down) {} (more |) | another {}
"""
BOUND_FRAMES = """
    (stay | keep | remain | keep it | keep the {name} | be | go | fly | run) (below | above | under | over | within |
    at least | at most | no (more | less | higher | lower) than) {} | (don't | never | do not) (exceed | pass |
    (go | get | drop | rise) (above | below | over | under | past | beyond | higher than | lower than)) {} |
    (maximum | minimum | max | min) {name} (of | is |) {} | {name} (under | over | above | below | at least |
    at most) {}
"""
DELAY_FRAMES = """
    (in | after) {count} (seconds | minutes | hours), {x} | {x} (in | after | for | within) {count} (seconds |
    minutes) | wait {count} (seconds | minutes)(, | and | , then) {x}
"""
QUESTION_FRAMES = """
    (why did | did | when did | how did | how often do | when will | why would | how do | do) (you | we | they |
    he) {x}? | (what happens if | what if | tell me why | explain why | do you know if | i wonder whether) (you | we |
    they) {x}? | (what does it mean | how long does it take | is it hard | is it dangerous | who told you |
    is it legal) to {x}?
"""
NOUN_QUESTION_FRAMES = """
    (is | was) {x} (free | safe | open | clear | ready | far | flat | occupied | ok | any good)? | (where |
    what) is {x}? | how (big | far | wide | old | high | long | good) is {x}? | (who | what) (built | is on | is near |
    owns) {x}? | (describe | paint | photograph | clean | measure | rename | draw | repair | sell | scan |
    tell me about) {x} | (take a picture | show me a map | what is the size | what do you think) of {x} |
    {x} was (built | painted) last year
"""
VAGUE_FRAMES = """
    (a bit | a little | much | slightly | go | move | make it | even) (higher | lower | more | less | further |
    closer) | (what is | what's | tell me | report | show | check | log | read out) (the | your |
    our) (current |) {name}(? |) | (increase | decrease | change | set | raise | lower | adjust) the {name} (a bit |
    a lot | to |) | (is the {name} | are (you | we) (at | near) | is it | was the {name} | have you reached) {} (yet |
    now | already |)? | the {name} was {} (yesterday | last time | an hour ago)
"""
