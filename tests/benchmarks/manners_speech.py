"""What is said in manners.py, in two sets: the rules were tuned on one, and are measured on the other.

A model wrote the sentences, and labelled them as finished, as a listener's or as interruptions.
"""

import functools
import hashlib
import itertools
import json
import re
from pathlib import Path

import clips
import numpy as np

RATE = clips.RATE
RECORDED = Path(__file__).resolve().parents[3] / "shared" / "speech"
#: LibriSpeech's numbers.
READERS = {"tune": ("367", "1688"), "measure": ("2414", "2609", "3331")}


def _lines(text):
    return [line.strip() for line in re.split(r"[\n|]", text) if line.strip()]


QUESTIONS = {
    "tune": [text for text in clips.SENTENCES if text.endswith("?")]
    + _lines("""
        Can you book a table for six at the Italian place? | What time does the pharmacy close on Sundays?
        Who is this parcel for? | Where are you from? | How much does a return ticket to Leeds cost?
        What are you talking about? | Do you know what time it is? | Could you turn the heating on?
        Is there a cheaper flight on Monday morning? | What should I cook for dinner tonight?
        How do I get red wine out of a white shirt? | When did the first people land on the moon?
        Why is my laptop so slow? | Which is bigger, Spain or Sweden? | Can you help me with that?
        What is a good name for a small black dog? | How many legs does a spider have?
        Should I take an umbrella with me today? | What does this word mean? | How are you?
        Would you read me the last message from my brother? | What can you do?
        Are there any good films on this evening? | How far is the nearest petrol station?
        What kind of music do you like? | Did anyone call while I was out?
        What is the tallest mountain in South America? | How long does it take to fly from Paris to Tokyo?
        Can you recommend a good book about ancient history? | Why does bread go stale so quickly?
        Who painted the ceiling of the Sistine Chapel? | Is it safe to give chocolate to a rabbit?
        What is glass made of? | When is the next bus to the city centre?
        Could you set an alarm for seven in the morning? | How do you say good night in Italian?
        Where did I leave my car keys? | What happens if you mix blue and yellow paint?
        Do I need a visa to visit Canada? | Which planet is closest to the sun?
        How often should I water a cactus? | What was the weather like yesterday?
        Can I freeze cooked rice? | Who won the football match last night?
        What is the difference between a frog and a toad? | Will the shops be open tomorrow?
        How old is the universe? | Would you mind saying that again?
        What do penguins eat in the winter? | Is there anything I can do about a squeaky door?
        Why do leaves change colour in the autumn? | How many people live in Australia?
        Can you tell me where the library is? | What should I wear to a summer wedding?
        Does this train stop at the airport? | How can I learn to play the piano?
        What is this button for? | Have you got any tips for a job interview?
        Where is the best place to see the northern lights? | Are tomatoes a fruit or a vegetable?
        How deep is the ocean? | What language do they speak in Brazil?
        Could you explain how a rainbow forms? | Who invented the telephone?
        Should I paint the walls before the ceiling? | What day is it?
        What is the population of Japan? | How do I reset my router? | Can you turn the volume down a little?
        Why are flamingos pink? | Who was the first woman in space? | Is the swimming pool open today?
        What does a plumber charge for an hour? | When will my new glasses be ready?
        Could you call me a taxi? | How does a microwave heat food? | Where is the nearest cash machine?
        What are the symptoms of the flu? | Do you have a table by the window?
        Which wine goes well with fish? | How tall is a giraffe? | What is on my list for today?
        Can I pay by card? | Who is the president of Mexico? | Is it cheaper to go by bus or by train?
        What can I use instead of butter? | How was your day? | Why is the printer making that noise?
        Are you still there? | What did you say? | How many calories are in a banana?
        Does it rain a lot in Scotland? | Where were we? | Can you find out when the concert starts?
        What would you do in my place? | Is that true? | How do I get from the station to the old town?
        When do the clocks go back? | What is a black hole? | Did I lock the front door?
        Could you send that to my phone? | How long will it take?
    """),
    "measure": _lines("""
        What is the longest river in Africa? | How much sugar is there in a can of lemonade?
        Can you suggest a quick lunch for two children? | Why do onions make people cry?
        Who designed the tower in the middle of Paris? | Is it too late to plant tulips this year?
        What is paper made from? | When does the post office open on Saturday?
        Could you add some milk to my next order? | How do you spell the word necessary?
        Where can I park near the hospital? | What happens when a star runs out of fuel?
        Do I have any meetings this afternoon? | Which country has the most islands?
        How long should I leave the cake in the oven? | What was the name of that restaurant?
        Can dogs eat apples? | Who directed the film about the giant shark?
        What is the fastest way to get rid of hiccups? | Will it be windy at the coast?
        How heavy is an elephant? | Would you tell me a joke? | What do bears do during the winter?
        Is there a way to make my battery last longer? | Why does the moon look bigger near the horizon?
        How many minutes are there in a week? | Can you check whether my parcel has been sent?
        What should I bring to a dinner party? | Does this jacket come in a larger size?
        How can I get my baby to sleep? | Who am I speaking to? | Have I paid the electricity bill yet?
        Where do swallows go when it gets cold? | Are the roads clear between here and the airport?
        How hot is the sun? | What money do they use in Switzerland? | Could you describe how an engine works?
        Who discovered penicillin? | Should I water the garden in the evening? | What year is it?
    """),
}
REQUESTS = {
    "tune": [text for text in clips.SENTENCES if text.endswith(".")]
    + _lines("""
        I'd like a table for six. | Send a message to Anna saying that I will be late.
        I need to change the date of my appointment. | Play something quiet in the living room.
        I think I left my phone in the taxi. | Find me a recipe with chicken and mushrooms. | Turn it off.
        My order arrived yesterday but the box was empty. | I want to know more about black holes.
        I would like to order a large pizza with olives and extra cheese.
        Put a meeting with the dentist in my calendar for next Thursday.
        My washing machine makes a strange noise whenever it starts to spin.
        We are looking for a quiet hotel near the beach.
        Write a short poem about the first day of spring.
        I have been trying to reach your office since early this morning.
        Please cancel my subscription at the end of the month.
        Tell my wife that the train has been delayed again.
        I was wondering whether you could move my flight to Friday.
        Give me three ideas for a birthday present.
        Set a timer for ten minutes. | I need some help with my tax return. | Read me the news.
        Show me how to tie a tie. | My internet has been down since last night. | That sounds good to me.
        I am trying to find a cheap flight to Rome. | Open the garage door. | Tell me more about that.
        Order another bag of coffee beans from the same shop. | I don't understand.
        Let's try something else. | Help me write an email to my landlord. | I forgot my password again.
        Make it a bit shorter.
    """),
    "measure": _lines("""
        I would like to book a double room with a view of the lake.
        Move my appointment with the doctor to Wednesday afternoon.
        The light in the bathroom keeps flickering when I close the door.
        We need a bigger car for our trip to the mountains. | Make up a song about a cat who loves the rain.
        I have been waiting for a refund since the beginning of March.
        Please switch the heating off before you lock the house.
        Let my manager know that the report is almost ready.
        I was hoping that you could help me with my homework. | Name three animals that live in the desert.
    """),
}
ANSWERS = {
    "tune": _lines("""
        Yes, please. | No, thank you. | Thank you. | That's all. | Thanks, that was helpful. | I don't know.
        The blue one. | At seven, please. | For two people. | That's right. | Not this time. | Tell me more.
        What about you? | I think so. | Yes, I do. | No, it isn't. | The second one. | See you later.
        That would be great. | How about tomorrow? | No, that's wrong. | That's enough. | Skip this part.
        I'm fine. | Try again. | It works now. | In the morning. | Do it. | I like that. | You are right.
        Just the coffee. | I'm not sure. | That helps. | Please go on. | It was yesterday. | To the airport.
        Thank you very much. | I have two. | Send it now. | Both of them.
    """),
    "measure": _lines("""
        No, thanks a lot. | That's it. | The red one, please. | I agree. | That is fine. | On the left.
        I'm done. | Book it. | Not that one. | I hope so. | Yes, it does. | The day after tomorrow.
        You choose. | It is broken. | I need both. | That sounds nice. | Talk to you soon. | Read it again.
        With milk, please. | I did that already.
    """),
}
FOREIGN = [
    line.split(" ", 1)
    for line in _lines("""
        de Wie spät ist es? | de Mach bitte das Licht an. | de Wo finde ich den nächsten Bahnhof?
        fr Quelle heure est-il? | fr Je voudrais une table pour six. | fr Où se trouve la gare?
        es ¿Qué tiempo hace hoy? | es Quiero un billete para Madrid. | es ¿Dónde está la farmacia?
        it Che ore sono? | it Vorrei un caffè, per favore. | nl Hoe laat is het? | nl Doe het licht aan.
    """)
]
# Piper spells "mm-hmm" out, as "em em hum". It can say "um-hum".
LISTENERS = {
    "tune": _lines("""
        Uh-huh. | Okay. | Yeah. | Right. | Um-hum! | I see. | Sure. | Oh, okay. | Yes. | Got it. | All right.
        Yep. | Ah, right. | Okay, yeah. | Uh-huh! | Okay! | Oh, I see. | Wow. | Uh-huh, | Okay, | Yeah!
        Right! | I see! | Ah, okay. | Oh, right. | Yeah, yeah. | Right, okay. | Sure! | Oh, wow. | Ah, I see.
        Yes, okay. | Oh, yeah. | Ah, yes. | Okay, good. | Oh, nice. | Hmm. | Aha. | Cool. | Go on. | True.
        Uh-huh; | Okay; | Yeah, | Right, | Um-hum. | I see, | Yep! | Got it! | Ah, sure. | Oh, yes.
        Right, right. | Okay, I see. | Oh, good. | Yeah, sure. | Yes, yes. | Okay, right. | Right, I see.
        Yeah, okay. | Oh, great. | Ah, nice. | Okay, sure. | Yeah, right. | Yes, I see. | Good, good.
        Uh-huh, yeah. | Yeah, exactly. | Oh, interesting. | That's right. | Makes sense. | Okay, got it.
        Uh-huh: | Okay: | Yeah; | Right; | Um-hum, | I see; | Yep, | Got it, | Ah, good. | Yes, right.
        Okay, okay. | Yeah, I see. | Oh, cool. | Sure, yeah.
    """),
    # There are few such words, so these are the same ones, said or joined otherwise.
    "measure": _lines("""
        Uh-huh? | Okay? | Yeah: | Right: | Um-hum; | I see: | Yep; | Got it; | Ah, yeah. | Right, yes.
        Sure, sure. | Right, yeah. | Oh, sure. | Okay, cool.
    """),
}
INTERRUPTIONS = {
    "tune": _lines("""
        Wait. | Stop. | Wait, stop. | No, that's wrong. | Hold on a second. | Can you repeat that?
        Okay, but what about the price? | Actually, I meant Monday. | Sorry, what? | That's enough.
        Wait. | Stop. | Stop talking, please. | Wait, go back a bit. | No, I said Vienna. | Hang on.
        Excuse me, how much was that? | What does that mean? | Yeah, but I don't have a kettle.
        Could you speak more slowly? | Never mind. | Let's talk about something else.
        I already know all that. | Skip this part.
    """),
    "measure": _lines("""
        Wait! | Stop! | Stop there, please. | Wait, say that again. | No, I asked about coffee. | Hold on.
        Sorry, which one was first? | Why is that? | Okay, but I have no oven. | Can you keep it short?
        Forget it. | Tell me about something different. | I didn't ask for that. | Go back to the start.
    """),
}


def trimmed(samples):
    """Cut where it falls 30 dB below its loudest."""
    power = (samples[: len(samples) // 160 * 160].reshape(-1, 160) ** 2).mean(1)
    loud = np.flatnonzero(power > power.max() / 1000)
    return samples[160 * loud[0] : 160 * (loud[-1] + 1)]


def spoken(texts, count=None):
    """(text, samples), in three voices by turns. No text has the same voice twice until it has had all."""
    voices, found = list(clips.VOICES), []
    for n in range(count or len(texts)):
        rounds, place = divmod(n, len(texts))
        found.append((texts[place], trimmed(clips.speak(texts[place], voices[(place + rounds) % 3]))))
    return found


def recorded(which):
    import msr_framework as msr

    lines = map(json.loads, (RECORDED / "manifest.jsonl").read_text("utf-8").splitlines())
    return [
        (line["text"], msr.Audio.load(RECORDED / line["file"]).mono(RATE).samples.numpy())
        for line in lines
        if line["file"].split("-")[0] in READERS[which]
    ]


def cough(seed):
    """Not a real one: one or two bursts of rough voice and breath, through a throat's resonances."""
    rng, time = np.random.default_rng(seed), np.arange(RATE * 3 // 10) / RATE
    pitch = rng.uniform(120, 260) * (1.3 - time) * (1 + 0.05 * rng.standard_normal(len(time)))
    source = np.diff(np.cumsum(pitch / RATE) // 1, prepend=0) * 8 + rng.standard_normal(len(time))
    hertz = np.fft.rfftfreq(len(time), 1 / RATE)
    throat = sum(
        1 / (1 + ((hertz - peak * rng.uniform(0.85, 1.15)) / 120) ** 2) for peak in (600, 1300, 2500)
    )
    burst = np.fft.irfft(np.fft.rfft(source) * throat) * np.exp(-9 * time) * np.minimum(1, 200 * time)
    return np.tile(0.5 * burst / np.abs(burst).max(), 1 + seed % 2).astype(np.float32)


def remembered(kind, samples, compute):
    """What `compute` gives for these samples, from the disk after the first time."""
    path = clips.CACHE / kind / f"{hashlib.sha256(samples.tobytes()).hexdigest()[:24]}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


@functools.cache
def _speller():
    from transformers import Wav2Vec2ForCTC

    return Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()


def word_gaps(samples):
    """The quietest place between each two words, in samples. wav2vec2 says where the letters are."""

    def find():
        import torch

        with torch.inference_mode():
            normal = torch.from_numpy((samples - samples.mean()) / samples.std())
            tokens = _speller()(normal[None]).logits[0].argmax(-1).numpy()
        # A frame is 320 samples. The token 4 is the space, and the letters follow it.
        letters, gaps = np.flatnonzero(tokens > 4), []
        for last, first in itertools.pairwise(letters):
            if 4 in tokens[last:first]:
                places = range(320 * (last + 1), 320 * first + 1, 80)
                gaps.append(min(places, key=lambda at: samples[at - 80 : at + 80].var()))
        return gaps

    return remembered("word-gaps", samples, find)


def with_pauses(sentences, count, seed=0):
    """(text, the number of words before the pause, the sound before it, its seconds, the sound after it).

    The place is drawn evenly from all that have two words before them, whether or not those make a sentence.
    """
    rng, found = np.random.default_rng(seed), []
    places = [list(rng.permutation(list(enumerate(word_gaps(s), 1))[1:])) for _, s in sentences]
    fade = np.linspace(1, 0, 160, dtype=np.float32)
    while len(found) < count:
        for (text, samples), left in zip(sentences, places, strict=True):
            if left:
                words, at = map(int, left.pop())
                before, after = samples[:at].copy(), samples[at:].copy()
                before[-len(fade) :] *= fade
                after[: len(fade)] *= fade[::-1]
                found.append((text, words, before, rng.uniform(0.6, 1.5), after))
    return found[:count]
