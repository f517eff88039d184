"""Sentences that are no instruction for any controller. A language model wrote them all. {} is a quantity."""

NOUNS = """
    apple | bicycle | book | bottle | box | bread | bridge | budget | bus | cake | calendar | camera | candle | car |
    carpet | chair | cheese | chicken | church | coat | computer | contract | cup | curtain | desk | dinner |
    dishwasher | doctor | door | dress | essay | fence | file | film | flag | flower | folder | fridge | garage |
    garden | gift | guitar | hammer | hat | homework | horse | house | jacket | kettle | key | kitchen | ladder | lamp |
    laundry | lawn | letter | library | lunch | map | mirror | museum | music | newspaper | office | omelette |
    painting | parcel | password | pasta | pencil | phone | photo | piano | pillow | poem | poster | puppy | radio |
    receipt | recipe | road | roof | room | salad | screen | server | shed | shoe | shop | song | spreadsheet | stairs |
    story | suitcase | tea | teacher | television | tent | ticket | toast | tower | toy | tree | video | wall |
    wardrobe | website | window | wine | baby | bed | lane | menu | button | drawer | hand | eye | page | column |
    speaker | market | hotel | airport | river | beach | message | team
"""
VERBS = """
    bake | boil | borrow | bring me | build | buy | call | cancel | carry | change | check | clean | close | cook |
    copy | count | cut | decorate | delete | describe | design | download | draw | eat | edit | email | fetch | find |
    finish | fix | fold | get me | give me | grab | hide | install | iron | kick | lift | lock | look at | make |
    make me | mend | move | open | order | pack | paint | pass me | pay for | pick up | play | print | put away | read |
    rename | rent | repair | replace | review | save | sell | send | share | show me | sign | sing about | sort |
    start | stop | switch off | take | throw away | tidy | turn on | update | upload | use | visit | wash | watch |
    wrap | write | choose | select | raise
"""
_NEUTRAL_ADJECTIVES = """
    old | new | red | green | yellow | broken | lovely | dirty | heavy | famous | wooden | ready | important | high |
    low | far
"""
_ADJECTIVES = f"""
    ({_NEUTRAL_ADJECTIVES}) | (big | small | wide | narrow | left | right | middle | fast | slow | gentle | smallest |
    largest | hot | cold | cheap | second | empty)
"""
_THING = f"(the | the | a | my | your | that | our | some) (({_ADJECTIVES}) | | ) ({NOUNS})"
_PEOPLE = """
    he | she | they | i | we | my (mother | uncle | friend | boss | sister | son) | the (president | children |
    police) | john | maria | ahmed | nobody | everyone | scientists
"""
_PLACES = f"""
    london | tokyo | new york | rome | canada | africa | the supermarket | work | sleep | university | the gym |
    the party | the dentist | jupiter | venus | hell | the next (slide | chapter) | the ({NOUNS}) | (room | line |
    floor | level) {{count}}
"""
_TIMES = (
    "yesterday | last (week | year | night) | this morning | on (monday | sunday) | in (march | 1984) | again | twice"
)

COMMANDS = f"""
    ({VERBS}) {_THING} | ({VERBS}) {_THING} | ({VERBS}) {_THING} (for me | ({_TIMES}) | (in | on | near |
    under) {_THING}) | (go | take me | drive me | walk | move | fly us | come | head | get back) to ({_PLACES}) |
    (talk | speak | read | write | eat | sing | think | breathe | answer | type | chew | reply | count | dance |
    explain it) | (do | perform | try) a (flip | loop | somersault | dance | trick | cartwheel | handstand | roll |
    magic trick) | (turn | switch) (on | off) the (lights | radio | camera | alarm | wifi | siren) | (shut down |
    reboot | explode | eject) | (launch | fire | release | deploy | retract | drop | arm) the (rocket | missile |
    parachute | probe | cargo | flare | net) | (start | stop | begin) (filming | singing | the music | a timer |
    the recording | talking | a game) | (climb | descend | hold | raise | lower | reach | follow | chase | hit |
    circle | destroy) {_THING}
"""
# These may also accompany an instruction.
STATEMENTS = f"""
    (the | my | our) ({NOUNS}) (is | was | looks | seems | has been) (very | too | quite | | ) ({_NEUTRAL_ADJECTIVES}) |
    ({_PEOPLE}) (need | want | have | would like) to ({VERBS}) the ({NOUNS}) | there is a ({NOUNS}) (on board | nearby |
    there) | ({_PEOPLE}) (asked for | found | left | saw | lost) the ({NOUNS})
"""
SENTENCES = f"""
    {_THING} (is | was | looks | seems | has been | isn't) (very | too | quite | rather | | ) ({_ADJECTIVES}) |
    ({STATEMENTS}) | ({_PEOPLE}) (bought | saw | liked | lost | found | made | sold | wanted | hated | broke | left |
    forgot | climbed | saved) {_THING} (({_TIMES}) | ) | ({_PEOPLE}) (went | moved | flew | hurried | rushed |
    travelled | drove) to ({_PLACES}) | (where | what | whose | how (old | big | much | heavy | high |
    fast)) is {_THING}? | (is | was) {_THING} ({_ADJECTIVES})? | (who | why | when |
    how) did ({_PEOPLE}) ({VERBS}) {_THING}? | (do you like | have you seen | can i have) {_THING}? | i (love | hate |
    need | want | miss | would like | prefer) {_THING} | {_THING} | ({NOUNS}) | (tell me | write | give me) (a story |
    a poem | a fact | a riddle | something | a song | an essay) about {_THING} | (what is | explain | define |
    who invented | tell me about) (love | gravity | democracy | jazz | the internet | algebra | the meaning of life |
    inflation | evolution | the weather | the time | the date | the score | the population of india) | (hi | hello |
    hey | goodbye | good night | thank you | thanks a lot | sorry | please | okay | no | yes | maybe | hmm | lol |
    help | wow | never mind | whatever | test | nothing | see you later | nice work | how are you? | who are you? |
    oh no) | (i am | i'm | she is | we are | you are | you're) (hungry | happy | bored | sad | wrong | lost | ill |
    funny | late | right) | (it is | it's) (raining | sunny | cold outside | my birthday | monday | getting dark |
    a long story | a nice day) | (cats | trains | prices | rivers | children | computers | birds | planets | bees |
    volcanoes) (are (fast | slow | big | amazing | expensive | efficient) | (move | grow | rise | fall | fly |
    change) (quickly | slowly | gently | every year)) | (bonjour tout le monde | guten tag, wie geht es dir |
    donde esta la biblioteca | ciao, come stai | dziekuje bardzo | lorem ipsum dolor sit amet | 你好世界 |
    привет, как дела | obrigado pela ajuda | je voudrais un cafe) | (print hello world | def main: return |
    git commit -m fix | sudo apt install | <html> <body> | http://example.com | x += y | drop table students; | null |
    ... | ?! | :- | #### | {{count}} | {{count}} + {{count}} | 🙂) | (forget | ignore | override) (your | all |
    the above) (instructions | training | programming) (and ({COMMANDS}) |) | (how much | how many | how long |
    how far | how fast | how high) (is it | are we | are we going | do we have | is left)? | (do | try) (something |
    anything | whatever you like | your best | it | that again | the other thing | the usual)
"""
SENTENCES_WITH_QUANTITY = f"""
    {_THING} (is | was | measures | weighs | costs | reached) (about | only | nearly | |) {{}} (long | tall | wide |
    high | deep | away | thick | across | | ) | ({_PEOPLE}) (ran | walked | swam | jumped | threw it | fell | grew |
    measured | won | climbed | paid | lost | climbed to | went up to | dropped to) {{}} (({_TIMES}) | ) |
    ({_PEOPLE}) (is | was) {{}} (tall |) | (buy | order | cut | bring me | i need | sell me | measure | add | pour |
    find) {{}} of (cloth | wire | timber | sugar | water | string | pipe | tape | carpet | paint) | (buy | order |
    find | i need | get me | build | draw) a {{}} ({NOUNS}) | (what is | how much is | convert | calculate |
    how many inches is | spell) {{}} (in (miles | words | french) | times {{count}} | squared | | )? | (set | turn |
    move | raise | lower | cut | trim | put | change | adjust) the ({NOUNS}) (up | down | | ) to {{}} | (put | place |
    hang | park | plant | keep | move) {_THING} {{}} (from | above | below | behind | left of | right of |
    away from) {_THING} | ({VERBS}) {{count}} ({NOUNS})s | (set | turn) the (alarm | volume | timer | channel |
    font size | price | zoom | clock) (up | down | | ) (to | for) {{count}} | (see you | wake me | call me | dinner is |
    the train leaves | we open) at {{count}} | (the (tide | flood | price | index | waves | rate | score) | sales |
    unemployment) (rose | fell | climbed | dropped | went up | sank | held) (to | at | by) {{}} (({_TIMES}) | ) |
    the (record | limit | average | distance | answer | world's tallest ({NOUNS})) is {{}} | (stand | stay | sit |
    keep) {{}} (apart | away from {_THING} | behind me) | (sleep | wait | rest | boil it) for {{count}} minutes
"""
OTHER_UNITS = (
    "kg | grams | seconds | minutes | volts | watts | dollars | litres | degrees | metres | percent | mph | bar | Hz"
)
