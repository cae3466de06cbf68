package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/headrace/headrace"
)

// maxKeyInput is far more than a key, and stops an endless input.
const maxKeyInput = 64 << 10

func keyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "key",
		Short: "Print the cluster key, or store one",
		Long: `Print the cluster key, or with --set store one from standard input.

Machines that talk to each other share one key. It comes from HEADRACE_KEY, or
the file that HEADRACE_KEY_FILE names, or a file in the user's configuration
directory that is made on first use.`,
		Example: "  ssh gpu-01 headrace key | headrace key --set",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 { // not repeated, since it may be a key
				return errors.New("key takes no arguments; --set reads the key from standard input")
			}
			return nil
		},
		ValidArgsFunction: cobra.NoFileCompletions,
	}
	set := cmd.Flags().Bool("set", false, "store the key that standard input holds")
	cmd.SetFlagErrorFunc(func(*cobra.Command, error) error {
		return errors.New("the only option of key is --set, which reads the key from standard input")
	})
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *set {
			return setKey(cmd.Context())
		}
		key, err := headrace.LoadKey()
		if err != nil {
			return err
		}
		_, err = fmt.Fprintln(stdout, key)
		return err
	}
	return cmd
}

func setKey(ctx context.Context) error {
	key, err := readSecret(ctx)
	if err != nil {
		return err
	}
	if strings.TrimSpace(key) == "" {
		return errors.New("standard input holds no key; nothing was changed")
	}
	if err := headrace.StoreKey(key); err != nil {
		return err
	}
	path, err := headrace.KeyPath()
	if err != nil {
		return err
	}
	stderr.line("Stored the key in %s", path)
	if os.Getenv("HEADRACE_KEY") != "" {
		stderr.line("HEADRACE_KEY is set, and is used instead until it is unset")
	}
	return nil
}

// readSecret reads all of standard input, or from a terminal one line without echo.
func readSecret(ctx context.Context) (string, error) {
	read := func() ([]byte, error) { return io.ReadAll(io.LimitReader(os.Stdin, maxKeyInput+1)) }
	fd := int(os.Stdin.Fd())
	if state, err := term.GetState(fd); err == nil {
		defer stderr.line("")
		defer func() { _ = term.Restore(fd, state) }() // after a signal, nothing else turns echo on
		fmt.Fprint(stderr, "Key: ")
		read = func() ([]byte, error) { return term.ReadPassword(fd) }
	}

	// A read of standard input cannot be cancelled. After a signal it ends with the process.
	var secret []byte
	done := make(chan error, 1)
	go func() {
		var err error
		secret, err = read()
		done <- err
	}()
	select {
	case <-ctx.Done():
		return "", context.Cause(ctx)
	case err := <-done:
		if len(secret) > maxKeyInput {
			err = fmt.Errorf("standard input holds more than %s, so it is not a key", formatSize(maxKeyInput))
		}
		return string(secret), err
	}
}
