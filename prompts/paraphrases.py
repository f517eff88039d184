"""The phrases that instructions are made from. A language model wrote every one; no person did.

The unseen paraphrases share no frame, noun or whole phrase with the training ones, though most share a key word such as
"left". The training ones are many, because a student that has met few loses control on any new word.
"""


def _split_phrases(text: str) -> tuple[str, ...]:
    return tuple(phrase.strip() for phrase in text.split("|"))


FRAMES = {
    "training": _split_phrases("""
        Land on {pad}, {manner} | Go to {pad} {manner} | Put her down on {pad}, {manner} | Take {pad}, {manner} |
        {manner}, head for {pad} | Aim for {pad} {manner} | {manner}: {pad} | Please use {pad}, {manner} |
        We want {pad}, {manner} | {pad}, {manner} | Fly to {pad} and land {manner} | Descend {manner} to {pad} |
        Get me onto {pad} {manner} | {manner}, set it on {pad} | Your goal is {pad}, {manner} |
        Could you reach {pad} {manner} | Park at {pad}, {manner} | {manner}, steer toward {pad} now |
        Proceed {manner} to {pad} | I would like {pad}, {manner} | Settle on {pad} {manner} | Choose {pad}; {manner} |
        You are cleared for {pad}, {manner} | Let's try {pad} {manner} | {manner}, come to rest upon {pad} |
        Deliver the cargo to {pad} {manner} | The crew is waiting at {pad}, so travel {manner} | Pick {pad} - {manner} |
        Guide the ship {manner} into {pad} | Our destination today is {pad}, {manner} | Drop us off by {pad} {manner} |
        Control says {pad}, {manner} | Approach {pad} {manner} and stop there | {pad} is ours; move {manner} |
        Lower the lander over {pad}, {manner} | It has to be {pad}, {manner} | {manner}, finish this trip on {pad} |
        Navigate towards {pad} {manner}, then shut off | Can we have {pad}, {manner} | Divert {manner} for {pad} |
        See {pad}? Arrive there {manner} | They need you on {pad} {manner} | {pad} please, {manner} |
        Carry them across to {pad}, {manner} | Plan a course to {pad} and follow it {manner} | Select {pad} {manner}
    """),
    "unseen": _split_phrases("Touch down at {pad}, {manner} | {manner}, bring us to {pad} | Make for {pad} {manner}"),
}
# Said before or after an order, and meaning nothing.
ASIDES = {
    "training": _split_phrases("""
        okay | listen | pilot | attention | over | thanks | roger that | good luck | new orders | this is the tower |
        all systems are go | if you would | do you copy | that is all | captain | well then | change of plan | hello |
        we are counting on you | stay calm | mind the rocks | the view is lovely | report when done | as we agreed |
        for mission 7 | in 3, 2, 1 | look out below | steady as she goes | up to you how | the dust has cleared
    """),
    "unseen": (),
}
NOUNS = {
    "training": _split_phrases("""
        pad | one | site | platform | spot | place | target | area | deck | flat bit | base | helipad | runway | apron |
        berth | bay | dock | clearing | patch | slab | marker | location | port | station | plateau | ledge | terrace |
        landing pad | landing site | parking space | patch of ground | level stretch | option | surface | square | lot
    """),
    "unseen": _split_phrases("landing zone | strip | field"),
}
# Left to right: the pad of middling width, the wide one, and the narrow one. {} is a noun.
PAD_PHRASES = {
    "training": (
        _split_phrases("""
            the left {} | the {} on the left | the leftmost {} | the western {} | the {} to the west |
            the first {} from the left | the left-hand {} | the medium {} on the left | that west side {} |
            the {} furthest left | a {} over to our left | the {} lying west | the westernmost {} | left {} |
            the {} by the left edge | whichever {} is most to the left | the outer {} out west | my left {} |
            the {} way off to the left | the {} along the western rim
        """),
        _split_phrases("""
            the middle {} | the {} in the centre | the central {} | the widest {} | the big {} |
            the {} between the others | the wide {} in the middle | that center {} | the largest {} | the broad {} |
            a large {} at the center | the bigger {} | the centermost {} | middle {} | the broadest {} |
            whichever {} is largest | the nice wide {} | the {} in between | the {} at the very middle | our big main {}
        """),
        _split_phrases("""
            the right {} | the {} on the right | the rightmost {} | the eastern {} | the {} to the east |
            the narrowest {} | the right-hand {} | that small {} | the narrow {} on the right | the {} furthest right |
            a {} over to our right | the smaller {} | the easternmost {} | right {} | the {} by the right edge |
            whichever {} is most narrow | the outer {} out east | my small, tight {} | the {} way off to the right |
            the little {} along the eastern rim
        """),
    ),
    "unseen": (
        _split_phrases("the {} on your left | the far left {} | the {} at the west end"),
        _split_phrases("the {} in the middle | the wide central {} | the biggest {}"),
        _split_phrases("the {} on your right | the tiny {} at the east end | the smallest {}"),
    ),
}
OBJECTIVE_PHRASES = {
    "training": (
        _split_phrases("""
            quickly | as fast as you can | in a hurry | without delay | at top speed | as soon as possible |
            and be quick | rapidly | with no time to lose | urgently | fast | speedily | and hurry up | in record time |
            the quickest way | since time is short | at a rapid pace | the sooner the better | because it is urgent |
            and go faster
        """),
        _split_phrases("""
            sparing fuel | and save fuel | using little propellant | economically | with the least burn |
            going easy on the tank | frugally | conserving gas | on minimal fuel | efficiently | and watch the fuel |
            in economy mode | burning less | since fuel is scarce | the most efficient way | with gas to spare |
            and be frugal | because the tanks are nearly dry | at a modest fuel cost | rationing our propellant
        """),
    ),
    "unseen": (
        _split_phrases("swiftly | and make it fast | at speed"),
        _split_phrases("without wasting fuel | saving propellant | and keep fuel use low"),
    ),
}
