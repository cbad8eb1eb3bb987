package copier

import "context"

// Follow makes one pass over what has changed, and neither holds nor slows the source. It is for a copy that waits for
// its writer to stop before it calls Finish, and so need not outrun it.
func (c *Copy) Follow(ctx context.Context) error {
	if err := c.source.Flush(ctx); err != nil {
		return err
	}
	if _, err := c.collect(); err != nil {
		return err
	}
	if err := c.pass(ctx, false, true); err != nil {
		return err
	}
	c.reporter.Progress(c.done, c.done)
	return c.destination.Sync()
}
