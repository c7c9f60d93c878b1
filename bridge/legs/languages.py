"""The language of a call: its tag, its name, and its ways to say "mm-hm"."""

from functools import cache

_ANYWHERE = "mm, hm, mm-hm, um-hum, uh-huh, aha, ah, oh, ok, okay"
_BACKCHANNELS = {
    "en": "uh huh, uh-hum, uh, um, o k, kay, mkay, yeah, yep, yup, yes, yah, ya, aye, right, "
    "alright, all right, sure, I see, I know, got it, gotcha, good, great, cool, nice, fine, wow, "
    "true, exactly, that's right, that's true, of course",
    "es": "ajá, aja, ujú, ujum, eh, sí, si, ya, vale, claro, bueno, bien, muy bien, de acuerdo, "
    "entiendo, exacto, correcto, perfecto, dale, okey, por supuesto, eso es",
    "fr": "hum, euh, oui, ouais, d'accord, bien, très bien, bon, voilà, je vois, bien sûr, "
    "tout à fait, exactement, entendu, parfait",
    "de": "äh, ähm, ja, jo, genau, gut, sehr gut, klar, alles klar, richtig, stimmt, verstehe, "
    "ach so, in Ordnung, natürlich",
    "it": "eh, sì, si, già, certo, va bene, bene, capisco, ho capito, esatto, d'accordo, perfetto",
    "pt": "aham, ahã, uhum, sim, é, tá, tá bom, está bem, pois, certo, claro, entendi, isso, exato",
    "nl": "eh, ja, oké, goed, prima, precies, juist, klopt, inderdaad, natuurlijk, is goed",
}


def base_of(tag: str | None) -> str:
    """Such as "es" for "es-MX". An agent that names no language has English defaults."""
    return (tag or "en").partition("-")[0]


def backchannels_of(tag: str | None) -> tuple[str, ...]:
    lists = filter(None, (_ANYWHERE, _BACKCHANNELS.get(base_of(tag))))
    return tuple(", ".join(lists).split(", "))


def normalised(text: str) -> str:
    """The BCP 47 tag, such as "es-MX" for "es_mx". Raises `ValueError`."""
    from babel import Locale, UnknownLocaleError  # most configs name no language

    try:
        locale = Locale.parse(text.strip().replace("_", "-"), sep="-")
    except ValueError, UnknownLocaleError:
        tags = {name.casefold(): tag for tag, name in Locale("en").languages.items()}
        meant = tags.get(text.strip().casefold())
        advice = f'write "{meant}"' if meant else 'write one such as "es" or "pt-BR"'
        raise ValueError(f"is not a language tag; {advice}") from None
    return "-".join(filter(None, (locale.language, locale.territory)))


@cache
def name_of(tag: str) -> str:
    """In English, for a prompt."""
    from babel import Locale

    return Locale.parse(tag, sep="-").english_name or tag
