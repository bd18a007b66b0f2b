"""`python -m pyro_amp`: run a program with Pyro's training steps on the fast path."""

if __name__ == "__main__":
    from pyro_amp.launcher.command import main

    main()
