"""Tools, and model-labelled tasks in which the second call needs the first one's result."""

EMAILS = {"alice": "ak77@example.com", "bruno": "b.r4@example.com", "chen": "cz19@example.com"}
EMAILS |= {"dara": "dq52@example.com", "emil": "e.v8@example.com", "farah": "fx31@example.com"}
HOMES = {
    "alice": "Tromso",
    "bruno": "Porto",
    "chen": "Xiamen",
    "dara": "Galway",
    "emil": "Graz",
    "farah": "Tunis",
}
DEGREES = {"tromso": 4, "porto": 19, "xiamen": 27, "galway": 11, "graz": 16, "tunis": 31}
PARCELS = {1041: "ZX-310", 2218: "QP-774", 3307: "LM-925", 4590: "TR-168", 5123: "HV-402", 6874: "BN-583"}
PLACES = {"ZX-310": "Leeds", "QP-774": "Lyon", "LM-925": "Turin", "TR-168": "Ghent", "HV-402": "Basel"}
PLACES |= {"BN-583": "Malmo"}


def home_city(name: str) -> dict:
    """Gives the city in which a person lives."""
    return {"city": HOMES[name.lower()]}


def get_weather(city: str) -> dict:
    """Gives the current temperature in a city."""
    return {"celsius": DEGREES[city.lower()]}


def tracking_code(order_number: int) -> dict:
    """Gives the tracking code of an order's parcel."""
    return {"tracking_code": PARCELS[order_number]}


def locate_parcel(tracking_code: str) -> dict:
    """Gives the place where the parcel with a tracking code is now."""
    return {"place": PLACES[tracking_code]}


def find_email(name: str) -> dict:
    """Gives a person's email address."""
    return {"address": EMAILS[name.lower()]}


def send_email(address: str, text: str) -> dict:
    """Sends an email to an address."""
    if address not in EMAILS.values():
        raise ValueError("there is no such address")
    return {"sent": True}


TOOLS = (home_city, get_weather, tracking_code, locate_parcel, find_email, send_email)


# A task is its words, the tool that must succeed with that argument, and what the answer must hold.
def _weather(words, name):
    city = HOMES[name.lower()]
    return words.format(name), "get_weather", city, str(DEGREES[city.lower()])


def _parcel(words, number):
    return words.format(number), "locate_parcel", PARCELS[number], PLACES[PARCELS[number]]


def _mail(words, name):
    return words.format(name), "send_email", EMAILS[name.lower()], ""


#: The first ten spell both steps out, and the others leave them to the model.
TASKS = [
    _weather("Find out which city {} lives in, and then get the weather there.", "Alice"),
    _weather("Look up {}'s home city and tell me the temperature in it.", "Bruno"),
    _weather("First get the home city of {}. Then check the weather in that city.", "Chen"),
    _weather("Where does {} live, and how warm is it there now?", "Dara"),
    _parcel("Get the tracking code of order {}, and then locate that parcel.", 1041),
    _parcel("Look up the tracking code for order {} and use it to find where the parcel is.", 2218),
    _parcel("What is the tracking code of order {}, and where is that parcel now?", 3307),
    _mail("Find {}'s email address, and then send an email there saying that I am late.", "Alice"),
    _mail("Look up the address of {} and email him that the meeting is at ten.", "Bruno"),
    _mail("First get {}'s email address. Then send a thank-you note to it.", "Chen"),
    _weather("What is the weather like where {} lives?", "Bruno"),
    _weather("How warm is it in {}'s home city?", "Alice"),
    _weather("Tell me the temperature in the city that {} lives in.", "Dara"),
    _parcel("Where is the parcel of order {} now?", 4590),
    _parcel("Which place has my order {} reached?", 1041),
    _parcel("Locate the parcel for order number {}.", 3307),
    _parcel("I am waiting for order {}. Where is it?", 2218),
    _mail("Email {} that dinner is at seven.", "Dara"),
    _mail("Send {} an email to say happy birthday.", "Chen"),
    _mail("Let {} know by email that the report is done.", "Alice"),
]
#: For trying prompts and settings, so that those above are not tuned to.
PRACTICE = [
    _weather("Check where {} lives, then report the weather in that place.", "Emil"),
    _weather("Is it hot in the town where {} lives?", "Farah"),
    _weather("I need {}'s city and its current temperature.", "Farah"),
    _parcel("Fetch order {}'s tracking code, and after that tell me where the parcel is.", 5123),
    _parcel("How far has the parcel from order {} come?", 6874),
    _mail("Get the email address of {}, and write to it that the keys are found.", "Emil"),
    _mail("Write {} an email that the train is cancelled.", "Farah"),
    _parcel("Track down order {} for me.", 5123),
]
